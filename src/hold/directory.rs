//! The state directory: where it is, and how to touch files in a place that other users can write.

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

use crate::message::Refusal;

const INSTALLED: &str = "/run/steprun";
const STICKY: u32 = 0o1000;
const WRITABLE_BY_ALL: u32 = 0o002;

/// An open directory. Everything is reached through it by a single name, never through a link.
pub struct Directory {
    pub path: PathBuf,
    pub metadata: Metadata,
    handle: File,
}

/// How a state directory came to be the one.
#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    Configured,
    Installed,
    Own,
}

impl Choice {
    /// A directory that root's config names is made for all users.
    pub fn is_made_shared(self) -> bool {
        self == Self::Configured && geteuid().is_root()
    }
}

/// The path of the state directory, and the directory itself if it is there already.
pub fn locate(configured: Option<&Path>) -> (Choice, PathBuf, io::Result<Directory>) {
    let at = |choice, path: PathBuf| (choice, path.clone(), Directory::open(path));
    if let Some(path) = configured {
        return at(Choice::Configured, path.into());
    }
    let installed = at(Choice::Installed, INSTALLED.into());
    if !installed.2.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return installed;
    }
    // Not TMPDIR or XDG_RUNTIME_DIR, which differ between one user's processes.
    let own = |base: &str| at(Choice::Own, format!("{base}/steprun-{}", geteuid()).into());
    match own("/dev/shm") {
        (_, _, Err(_)) if !Path::new("/dev/shm").is_dir() => own("/tmp"),
        in_memory => in_memory,
    }
}

/// The state directory, if any step has made it.
pub fn existing(configured: Option<&Path>) -> Result<Option<Directory>, Refusal> {
    match locate(configured) {
        (_, _, Ok(directory)) => Ok(Some(directory)),
        (_, _, Err(error)) if error.kind() == ErrorKind::NotFound => Ok(None),
        (_, path, Err(error)) => Err(unusable(&path, &error)),
    }
}

pub fn create(choice: Choice, path: PathBuf) -> io::Result<Directory> {
    let mode = if choice.is_made_shared() { 0o1777 } else { 0o700 };
    let make = |path, mode| fs::DirBuilder::new().recursive(true).mode(mode).create(path);
    // Not by chmod afterwards: a step that came in between would take it for single-user.
    let users_mask = umask(Mode::empty());
    let made = path.parent().map_or(Ok(()), |up| make(up, 0o755)).and_then(|()| make(&path, mode));
    umask(users_mask);
    made.and_then(|()| Directory::open(path))
}

pub fn unusable(path: &Path, error: &io::Error) -> Refusal {
    Refusal::new(format!("cannot use the state directory {}: {error}", path.display()))
        .remedy("repair it, or set state_dir in the config to a directory that you can write")
}

impl Directory {
    fn open(path: PathBuf) -> io::Result<Self> {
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

    pub fn set_mode(&mut self, mode: u32) -> io::Result<()> {
        self.handle.set_permissions(Permissions::from_mode(mode))?;
        self.metadata = self.handle.metadata()?;
        Ok(())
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
            return Some(format!("it belongs to uid {owner}, who could free other users' holds"));
        }
        (mode & WRITABLE_BY_ALL != 0 && mode & STICKY == 0)
            .then(|| "it is not sticky (chmod +t), so anyone could free another's hold".into())
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let mut names = Vec::new();
        for entry in Dir::openat(&self.handle, ".", flags, Mode::empty())? {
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
        use Errno::{EACCES, EAGAIN, ELOOP, ENODEV, ENOENT, ENXIO, EPERM};
        match self.open_entry(name, OFlag::O_RDONLY) {
            Ok(file) => {
                let metadata = file.metadata()?;
                Ok(metadata.is_file().then_some((file, metadata)))
            }
            Err(error) => match error.raw_os_error().map(Errno::from_raw) {
                Some(ENOENT | EACCES | EPERM | ELOOP | ENXIO | ENODEV | EAGAIN) => Ok(None),
                _ => Err(error),
            },
        }
    }

    /// Does nothing to what is gone already, or is another user's.
    pub fn remove(&self, name: &str) {
        let _ = unlinkat(&self.handle, name, UnlinkatFlags::NoRemoveDir);
    }

    pub fn handle(&self) -> &File {
        &self.handle
    }
}

fn is_ours_or_roots(owner: u32) -> bool {
    owner == 0 || owner == geteuid().as_raw()
}

/// Past `ulimit -f` a write does not fail: it kills the writer.
pub fn may_grow_to(size: u64) -> io::Result<()> {
    let (limit, _) = getrlimit(Resource::RLIMIT_FSIZE)?;
    if size <= limit { Ok(()) } else { Err(io::Error::other("`ulimit -f` is too low")) }
}
