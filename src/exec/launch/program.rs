//! Finds a task's program in `PATH` before anything is forked, so that a missing program starts no
//! task.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::stat::stat;
use nix::unistd::{AccessFlags, access};

use crate::exit::NotRunnable;

/// What `execvp` searches when there is no `PATH`.
const DEFAULT_PATH: &str = "/usr/bin:/bin";

/// The file to execute and its arguments, starting with the program's name.
pub struct Program {
    pub path: CString,
    pub arguments: Vec<CString>,
}

impl Program {
    /// Looks up the first of `words` in `search_path`, as a shell would.
    pub fn find(words: &[OsString], search_path: Option<&OsStr>) -> Result<Self> {
        let name = words.first().context("there is no command to run")?;
        let arguments = words.iter().map(|word| c_string(word)).collect::<Result<_>>()?;
        let path = locate(name, search_path.unwrap_or(DEFAULT_PATH.as_ref()))?;
        Ok(Self { path: c_string(path.as_os_str())?, arguments })
    }

    /// Returns the same program file with other arguments.
    pub fn with_words(&self, words: &[OsString]) -> Result<Self> {
        let arguments = words.iter().map(|word| c_string(word)).collect::<Result<_>>()?;
        Ok(Self { path: self.path.clone(), arguments })
    }

    /// Returns the error for an `execve` of this program that failed with `errno`.
    pub fn rejected(&self, errno: Errno) -> NotRunnable {
        NotRunnable::Rejected(OsStr::from_bytes(self.path.as_bytes()).into(), errno)
    }
}

pub fn c_string(text: &OsStr) -> Result<CString> {
    CString::new(text.as_bytes()).ok().with_context(|| format!("{text:?} has a NUL byte in it"))
}

fn locate(name: &OsStr, search_path: &OsStr) -> Result<PathBuf, NotRunnable> {
    let candidates = match name.as_bytes() {
        [] => Vec::new(),
        bytes if bytes.contains(&b'/') => vec![PathBuf::from(name)],
        _ => std::env::split_paths(search_path).map(|directory| directory.join(name)).collect(),
    };
    let searching = candidates.len() > 1;
    let mut rejected = None;
    for path in candidates {
        match check_executable(&path) {
            Ok(()) => return Ok(path),
            Err(Errno::ENOENT | Errno::ENOTDIR) => {}
            // As in a shell, a directory of `PATH` that cannot be searched is skipped.
            Err(_) if searching && !path.is_file() => {}
            Err(errno) => rejected = rejected.or(Some(NotRunnable::Rejected(path, errno))),
        }
    }
    Err(rejected.unwrap_or_else(|| NotRunnable::NotFound(name.into())))
}

fn check_executable(path: &Path) -> nix::Result<()> {
    access(path, AccessFlags::X_OK)?;
    if stat(path)?.st_mode & libc::S_IFMT == libc::S_IFDIR { Err(Errno::EISDIR) } else { Ok(()) }
}
