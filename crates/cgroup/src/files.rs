//! Reads and writes the directories and control files of a cgroup file system.
//!
//! Root uses plain paths here, even in a tree that is delegated to a user. A cgroup file system has
//! no symbolic or hard links, so a user cannot make a path in it lead to a file elsewhere.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, DirEntryExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::geteuid;

/// Reads a file whose text the kernel generates, in fewer system calls than `fs::read` would take.
pub fn read_bytes(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    // A file whose text the kernel generates has a size of 0, so `fs::read` would start with tiny
    // reads. `take` keeps `read_to_end` from asking for that size.
    let mut bytes = Vec::with_capacity(2048);
    File::open(path)?.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Returns the text of a cgroup's control file, without the last newline.
pub fn read(cgroup: &Path, name: &str) -> Result<String> {
    let path = cgroup.join(name);
    let bytes = read_bytes(&path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(String::from_utf8_lossy(bytes.trim_ascii_end()).into_owned())
}

/// Returns the last component of `path`, as text.
pub fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Returns the uid that owns `path`, or `None` if there is no such file.
pub fn owner(path: &Path) -> Option<u32> {
    Some(fs::metadata(path).ok()?.uid())
}

/// Whether this process may conclude anything from the name of `cgroup`.
///
/// A user can give any name to a cgroup in a delegated tree, so root trusts only the names of
/// cgroups that root owns. Other users have no privilege that a false name could misdirect.
pub fn has_trusted_owner(cgroup: &Path) -> bool {
    !geteuid().is_root() || owner(cgroup) == Some(0)
}

/// Returns the number that follows `key` in a control file of `key value` lines.
pub fn field(cgroup: &Path, name: &str, key: &str) -> Option<u64> {
    let text = read(cgroup, name).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

/// Makes the cgroup `name` in `parent`. Other users can read the new cgroup and cannot add to it,
/// whatever this process's umask is.
pub fn make(parent: &Path, name: &str) -> io::Result<PathBuf> {
    let cgroup = parent.join(name);
    DirBuilder::new().mode(0o755).create(&cgroup)?;
    fs::set_permissions(&cgroup, Permissions::from_mode(0o755))?;
    Ok(cgroup)
}

/// Opens a cgroup's directory, which is how `bpf` and `clone3` are told of a cgroup.
pub fn open(cgroup: &Path) -> Result<File> {
    File::open(cgroup).with_context(|| format!("cannot open {}", cgroup.display()))
}

/// Opens a cgroup's control file for writing. A file that does not exist is not created.
pub fn open_for_writing(cgroup: &Path, name: &str) -> Result<File> {
    let path = cgroup.join(name);
    let file = File::options().write(true).open(&path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

/// Writes `value` to a cgroup's control file.
pub fn write(cgroup: &Path, name: &str, value: &str) -> Result<()> {
    let written = open_for_writing(cgroup, name)?.write_all(value.as_bytes());
    written.with_context(|| format!("cannot write {value:?} to {}", cgroup.join(name).display()))
}

/// Returns the cgroups directly beneath `cgroup`. The list is empty if `cgroup` is gone.
pub fn children(cgroup: &Path) -> Vec<PathBuf> {
    // A directory has two links, and one more for each directory in it. Most cgroups have no
    // children, and this check spares listing their many control files.
    if !fs::metadata(cgroup).is_ok_and(|directory| directory.nlink() > 2) {
        return Vec::new();
    }
    let Ok(entries) = fs::read_dir(cgroup) else { return Vec::new() };
    entries.flatten().filter(is_directory).map(|entry| entry.path()).collect()
}

/// As [`children`], but returns `None` if a child may be missing from the list.
///
/// When a cgroup is removed just as its parent is being listed, the kernel can skip the next entry.
/// So the list is known to be complete only if every listed child is still there afterwards.
pub fn all_children(cgroup: &Path) -> Option<Vec<PathBuf>> {
    let entries = fs::read_dir(cgroup).ok()?.collect::<io::Result<Vec<_>>>().ok()?;
    let mut children = Vec::new();
    for entry in entries.into_iter().filter(is_directory) {
        if entry.metadata().ok()?.ino() != entry.ino() {
            return None;
        }
        children.push(entry.path());
    }
    Some(children)
}

fn is_directory(entry: &fs::DirEntry) -> bool {
    entry.file_type().is_ok_and(|kind| kind.is_dir())
}
