//! steprun as root, called by a manager for an unprivileged user who tries to get more.

#[path = "../support/mod.rs"]
mod support;

mod root;
