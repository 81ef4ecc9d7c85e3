//! Moved to `cli/steprun/status_fd.rs`.
