//! Caches NVML's answers until the next boot. Each user has a cache file of their own and reads no
//! other, so that no user can feed false answers to another user or to root.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const PRIVATE: u32 = 0o600;

#[derive(Serialize, Deserialize)]
struct Cache<T> {
    boot: String,
    cards: T,
}

/// Returns the cached answers and their age. A file that is from an earlier boot, or that another
/// user could have written, is ignored.
pub fn read<T: DeserializeOwned>(directory: &Path) -> Option<(T, Duration)> {
    let safely = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(safely).open(path_in(directory)).ok()?;
    let status = file.metadata().ok()?;
    let is_ours = status.uid() == geteuid().as_raw() && status.mode() & 0o777 & !PRIVATE == 0;
    if !(is_ours && status.is_file() && status.nlink() == 1) {
        return None;
    }
    let Cache { boot, cards } = serde_json::from_reader(std::io::BufReader::new(file)).ok()?;
    if boot != boot_id()? {
        return None;
    }
    Some((cards, status.modified().ok()?.elapsed().unwrap_or_default()))
}

/// Replaces this user's cache file. A failure needs no report, since it only means that the next
/// launch asks NVML again.
pub fn write(directory: &Path, cards: impl Serialize) -> Option<()> {
    let text = serde_json::to_vec(&Cache { boot: boot_id()?, cards }).ok()?;
    // A write beyond the `ulimit -f` limit would kill this process with SIGXFSZ.
    if getrlimit(Resource::RLIMIT_FSIZE).ok()?.0 < text.len() as u64 {
        return None;
    }
    let path = path_in(directory);
    let draft = path.with_extension(std::process::id().to_string());
    let mut file = File::options().write(true).create_new(true).mode(PRIVATE).open(&draft).ok()?;
    let written = file.write_all(&text).and_then(|()| fs::rename(&draft, &path));
    written.or_else(|_| fs::remove_file(&draft)).ok()
}

fn path_in(directory: &Path) -> PathBuf {
    directory.join(format!(".nvml-{}", geteuid()))
}

fn boot_id() -> Option<String> {
    Some(procfs::sys::kernel::random::boot_id().ok()?.trim().to_owned())
}
