//! Where the ledger is and whether it can be used, for `stepctl check`.

use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, eaccess};

use crate::state::{INSTALLED, State};

/// The state directory that the calling user's steps would use.
pub struct Location {
    pub path: PathBuf,
    /// Whether other users' steps are in the same ledger.
    pub is_shared: bool,
    /// Why a step could not record its resources in the state directory, or why that record would
    /// not be safe there.
    pub problem: Option<String>,
}

impl Location {
    /// Examines the state directory, and creates nothing. `state_dir` is the config's key of that name.
    pub fn find(state_dir: Option<&Path>) -> Self {
        match State::find(state_dir) {
            Ok(state) => Self {
                is_shared: state.is_shared(),
                problem: state.weakness().or_else(|| why_unwritable(&state.path)),
                path: state.path,
            },
            Err(refusal) => Self {
                path: state_dir.unwrap_or(Path::new(INSTALLED)).into(),
                is_shared: false,
                problem: Some(refusal.cause),
            },
        }
    }
}

/// Says why this process cannot write in `directory`, or could not create the directory if it is
/// missing.
fn why_unwritable(directory: &Path) -> Option<String> {
    let nearest = directory.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let error = eaccess(nearest, AccessFlags::W_OK | AccessFlags::X_OK).err()?;
    Some(format!("cannot write {}: {}", nearest.display(), error.desc()))
}
