//! NVML's answers, kept for the rest of the boot. Each user has a file of their own and believes
//! no other, so that no one can give another user, or root, false answers.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::tree::Tree;

const PRIVATE: u32 = 0o600;

#[derive(Serialize, Deserialize)]
struct Cache<T> {
    boot: String,
    cards: T,
}

/// What was kept, and how long ago.
pub fn read<T: DeserializeOwned>(directory: &Path) -> Option<(T, Duration)> {
    let safely = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(safely).open(path_in(directory)).ok()?;
    let status = file.metadata().ok()?;
    let is_ours = status.uid() == geteuid().as_raw() && status.mode() & 0o777 & !PRIVATE == 0;
    if !(is_ours && status.is_file() && status.nlink() == 1) {
        return None;
    }
    let Cache { boot, cards } = serde_json::from_reader(std::io::BufReader::new(file)).ok()?;
    (boot == boot_id()?).then_some((cards, status.modified().ok()?.elapsed().unwrap_or_default()))
}

/// A failure only means that the next launch asks again.
pub fn write(directory: &Path, cards: impl Serialize) -> Option<()> {
    let text = serde_json::to_vec(&Cache { boot: boot_id()?, cards }).ok()?;
    // Past `ulimit -f`, a write would kill this process.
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
    Tree::live().text("proc/sys/kernel/random/boot_id").ok()?
}
