//! Reading and writing the kernel's small control files.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, DirEntryExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::geteuid;

/// The kernel gives such files no size, and makes their text anew for each small read.
pub fn read_bytes(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(2048);
    File::open(path)?.take(u64::MAX).read_to_end(&mut bytes).map(|_| bytes)
}

/// The text of a cgroup's file, without the last newline.
pub fn read(cgroup: &Path, name: &str) -> Result<String> {
    let path = cgroup.join(name);
    let bytes = read_bytes(&path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(String::from_utf8_lossy(bytes.trim_ascii_end()).into_owned())
}

pub fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub fn owner(path: &Path) -> Option<u32> {
    Some(fs::metadata(path).ok()?.uid())
}

/// Whether this process may go by the name of `cgroup`. A user can give any name to a cgroup in a
/// delegated tree, so root goes only by the names of root's own. Other users have no privilege
/// that a name could mislead.
pub fn has_trusted_owner(cgroup: &Path) -> bool {
    !geteuid().is_root() || owner(cgroup) == Some(0)
}

/// The number beside `key` in a file of `key value` lines.
pub fn field(cgroup: &Path, name: &str, key: &str) -> Option<u64> {
    let text = read(cgroup, name).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

/// Whatever the umask, other users can read the new cgroup and cannot add to it.
pub fn make(parent: &Path, name: &str) -> io::Result<PathBuf> {
    let cgroup = parent.join(name);
    DirBuilder::new().mode(0o755).create(&cgroup)?;
    fs::set_permissions(&cgroup, Permissions::from_mode(0o755)).map(|()| cgroup)
}

pub fn open(cgroup: &Path) -> Result<File> {
    File::open(cgroup).with_context(|| format!("cannot open {}", cgroup.display()))
}

pub fn open_for_writing(cgroup: &Path, name: &str) -> Result<File> {
    let path = cgroup.join(name);
    let file = File::options().write(true).open(&path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

pub fn write(cgroup: &Path, name: &str, value: &str) -> Result<()> {
    let written = open_for_writing(cgroup, name)?.write_all(value.as_bytes());
    written.with_context(|| format!("cannot write {value:?} to {}", cgroup.join(name).display()))
}

/// The cgroups directly beneath this one; none if it is gone.
pub fn children(cgroup: &Path) -> Vec<PathBuf> {
    // A directory has two links, and one more for each directory in it.
    if !fs::metadata(cgroup).is_ok_and(|directory| directory.nlink() > 2) {
        return Vec::new();
    }
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    directories.map(|entry| entry.path()).collect()
}

/// As [`children`], but `None` if one may be missing: when a cgroup is removed just as it is being
/// listed, the kernel can skip the next entry.
pub fn all_children(cgroup: &Path) -> Option<Vec<PathBuf>> {
    let mut entries = fs::read_dir(cgroup).ok()?.collect::<io::Result<Vec<_>>>().ok()?;
    entries.retain(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let is_still_there =
        |entry: &fs::DirEntry| entry.metadata().is_ok_and(|now| now.ino() == entry.ino());
    entries.iter().all(is_still_there).then(|| entries.iter().map(fs::DirEntry::path).collect())
}
