//! steprun as root, called by a manager for an unprivileged user who tries to get more.

extern crate support;

mod root;
