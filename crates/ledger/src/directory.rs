//! How to touch files in a directory that other users can write.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, mkdirat, umask};
use nix::unistd::{UnlinkatFlags, geteuid, unlinkat};

/// The owner that a user namespace shows for a user who is not in it.
const UNMAPPED_UID: u32 = 65534;
const STICKY: u32 = 0o1000;
const WRITABLE_BY_ALL: u32 = 0o002;

/// An open directory. Everything is reached through it by a single name, never through a link.
pub struct Directory {
    pub path: PathBuf,
    pub metadata: Metadata,
    handle: File,
}

impl Directory {
    pub fn create(path: &Path, mode: u32) -> io::Result<()> {
        let make = |path, mode| fs::DirBuilder::new().recursive(true).mode(mode).create(path);
        // Not by chmod afterwards: a step that came in between would take it for single-user.
        let users_mask = umask(Mode::empty());
        let parent = path.parent().map_or(Ok(()), |parent| make(parent, 0o755));
        let made = parent.and_then(|()| make(path, mode));
        umask(users_mask);
        made
    }

    pub fn open(path: PathBuf) -> io::Result<Self> {
        let with = |flags| File::options().read(true).custom_flags(flags).open(&path);
        let handle = match with(libc::O_DIRECTORY | libc::O_NOFOLLOW) {
            Err(error) if error.kind() == ErrorKind::NotADirectory => {
                // A link is followed only if no other user can have put it there.
                let link = fs::symlink_metadata(&path)?;
                if link.is_symlink() && !is_ours_or_roots(link.uid()) {
                    return Err(io::Error::other(format!("it is a link of uid {}", link.uid())));
                }
                with(libc::O_DIRECTORY)
            }
            opened => opened,
        }?;
        Ok(Self { path, metadata: handle.metadata()?, handle })
    }

    pub fn subdirectory(&self, name: &str) -> io::Result<Self> {
        let handle = self.open_entry(name, OFlag::O_RDONLY | OFlag::O_DIRECTORY)?;
        Ok(Self { path: self.path.join(name), metadata: handle.metadata()?, handle })
    }

    pub fn make_subdirectory(&self, name: &str) -> io::Result<()> {
        Ok(mkdirat(&self.handle, name, Mode::S_IRWXU)?)
    }

    pub fn set_mode(&self, mode: u32) -> io::Result<()> {
        self.handle.set_permissions(Permissions::from_mode(mode))
    }

    pub fn is_ours(&self) -> bool {
        self.metadata.uid() == geteuid().as_raw()
    }

    /// Whether other users can add their steps.
    pub fn is_shared(&self) -> bool {
        let by_group = self.metadata.mode() & STICKY != 0 && self.metadata.mode() & 0o020 != 0;
        by_group || self.metadata.mode() & WRITABLE_BY_ALL != 0
    }

    /// Why another user could remove our records, if one could.
    pub fn weakness(&self) -> Option<String> {
        let (owner, mode) = (self.metadata.uid(), self.metadata.mode());
        if !is_ours_or_roots(owner) {
            return Some(format!(
                "it belongs to uid {owner}, who could remove other users' records"
            ));
        }
        (mode & WRITABLE_BY_ALL != 0 && mode & STICKY == 0)
            .then(|| "it is not sticky (chmod +t), so anyone could remove another's records".into())
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let mut names = Vec::new();
        // Its owner may have removed it, or closed it to us.
        let listing = Dir::openat(&self.handle, ".", flags, Mode::empty()).map_err(Into::into);
        for entry in unless_absent(listing)?.into_iter().flatten() {
            let entry = entry?;
            let name = entry.file_name().to_str().ok().filter(|name| !name.starts_with('.'));
            names.extend(name.map(str::to_owned));
        }
        Ok(names)
    }

    /// Follows no link, and waits for no FIFO or lease. A new file is closed to other users.
    pub fn open_entry(&self, name: &str, flags: OFlag) -> io::Result<File> {
        let safely = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
        Ok(openat(&self.handle, name, flags | safely, Mode::S_IRUSR | Mode::S_IWUSR)?.into())
    }

    /// `None` for what is gone, not a plain file, or closed to us. A failure of our own, such as
    /// running out of descriptors, is an error: it must not make a hold look free.
    pub fn read_entry(&self, name: &str) -> io::Result<Option<(File, Metadata)>> {
        let Some(file) = unless_absent(self.open_entry(name, OFlag::O_RDONLY))? else {
            return Ok(None);
        };
        let metadata = file.metadata()?;
        Ok(metadata.is_file().then_some((file, metadata)))
    }

    /// Does nothing to what is gone already, or is another user's.
    pub fn remove(&self, name: &str) {
        let _ = unlinkat(&self.handle, name, UnlinkatFlags::NoRemoveDir);
    }

    pub fn handle(&self) -> &File {
        &self.handle
    }
}

fn unless_absent<T>(opened: io::Result<T>) -> io::Result<Option<T>> {
    use Errno::{EACCES, EAGAIN, ELOOP, ENODEV, ENOENT, ENOTDIR, ENXIO, EPERM};
    opened.map(Some).or_else(|error| match error.raw_os_error().map(Errno::from_raw) {
        Some(ENOENT | ENOTDIR | EACCES | EPERM | ELOOP | ENXIO | ENODEV | EAGAIN) => Ok(None),
        _ => Err(error),
    })
}

/// In a user namespace, the machine's root cannot be told from its other users.
fn is_ours_or_roots(owner: u32) -> bool {
    let maps_every_user = |map: String| map.split_whitespace().nth(2) == Some("4294967295");
    owner == 0
        || owner == geteuid().as_raw()
        || owner == UNMAPPED_UID
            && !fs::read_to_string("/proc/self/uid_map").map_or(true, maps_every_user)
}

/// Past `ulimit -f` a write does not fail: it kills the writer.
pub fn may_grow_to(size: u64) -> io::Result<()> {
    let (limit, _) = getrlimit(Resource::RLIMIT_FSIZE)?;
    if size <= limit { Ok(()) } else { Err(io::Error::other("`ulimit -f` is too low")) }
}
