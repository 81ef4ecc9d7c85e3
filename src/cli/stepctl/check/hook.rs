//! Whether a resource manager is set up to call steprun for each of its jobs.

use std::path::Path;

use nix::unistd::{AccessFlags, access};
use serde::Serialize;

/// What `stepctl check` found out about the way in which one resource manager calls steprun.
#[derive(Serialize)]
pub struct Hook {
    pub manager: &'static str,
    pub state: HookState,
    /// Where the resource manager is configured to call steprun, or else what is wrong with that
    /// configuration and how to put it right.
    pub text: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum HookState {
    Installed,
    Missing,
    /// The resource manager is configured to call steprun, but in a way that would make jobs fail
    /// or run without steprun's checks.
    Wrong,
    /// The resource manager did not show its configuration.
    Unknown,
}

impl HookState {
    /// The word for the state of a resource manager's call of steprun, in the text of
    /// `stepctl check`. Capitals mark a failed check.
    pub fn word(self) -> &'static str {
        match self {
            Self::Installed => "installed",
            Self::Missing => "missing",
            Self::Wrong => "WRONG",
            Self::Unknown => "unknown",
        }
    }
}

/// Whether `path` is a regular file that this process may execute.
pub fn can_run(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}
