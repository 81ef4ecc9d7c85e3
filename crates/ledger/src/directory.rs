//! Safe access to files in a directory that other users can write.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, fstatat, mkdirat, umask};
use nix::unistd::{UnlinkatFlags, geteuid, unlinkat};
use rustix::fs::RawDir;

/// The uid that a user namespace shows for a file whose owner is not mapped into the namespace.
const UNMAPPED_UID: u32 = 65534;
const STICKY: u32 = 0o1000;
const WRITABLE_BY_GROUP: u32 = 0o020;
const WRITABLE_BY_ALL: u32 = 0o002;

/// An open directory. Its files are reached through its descriptor, and never through a symbolic link.
pub struct Directory {
    pub path: PathBuf,
    /// The directory's metadata at the time when the directory was opened.
    pub metadata: Metadata,
    handle: File,
}

impl Directory {
    /// Creates the directory `path` with exactly `mode`, and any missing parents with mode 755.
    pub fn create(path: &Path, mode: u32) -> io::Result<()> {
        // The umask is cleared so that no chmod is needed. Another step that found the directory
        // before a chmod would take the directory for a private one.
        let users_mask = umask(Mode::empty());
        let outcome = create_with_parents(path, mode);
        umask(users_mask);
        outcome
    }

    /// Opens `path`. A symbolic link at `path` is followed only if root or this process's user owns
    /// the link.
    pub fn open(path: PathBuf) -> io::Result<Self> {
        let handle = match open_directory(&path, libc::O_NOFOLLOW) {
            Err(error) if error.kind() == ErrorKind::NotADirectory => {
                let link = fs::symlink_metadata(&path)?;
                if link.is_symlink() && !is_ours_or_roots(link.uid()) {
                    return Err(io::Error::other(format!("it is a link of uid {}", link.uid())));
                }
                open_directory(&path, 0)?
            }
            opened => opened?,
        };
        Ok(Self { path, metadata: handle.metadata()?, handle })
    }

    /// Opens the same directory as a new open file, which shares no lock or offset with `self`.
    pub fn open_again(&self) -> io::Result<File> {
        self.open_entry(".", OFlag::O_RDONLY | OFlag::O_DIRECTORY)
    }

    /// Whether the directory's path still leads to the directory that was opened.
    pub fn is_still_at_its_path(&self) -> bool {
        fs::metadata(&self.path)
            .is_ok_and(|now| now.dev() == self.metadata.dev() && now.ino() == self.metadata.ino())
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

    /// Whether the calling user owns the directory.
    pub fn is_ours(&self) -> bool {
        self.metadata.uid() == geteuid().as_raw()
    }

    /// Whether the directory's mode lets other users add the records of their steps.
    pub fn is_shared(&self) -> bool {
        let mode = self.metadata.mode();
        let is_shared_by_group = mode & STICKY != 0 && mode & WRITABLE_BY_GROUP != 0;
        is_shared_by_group || mode & WRITABLE_BY_ALL != 0
    }

    /// Explains how another user could remove the calling user's files from this directory. `None`
    /// if no user could.
    pub fn weakness(&self) -> Option<String> {
        let owner = self.metadata.uid();
        let mode = self.metadata.mode();
        if !is_ours_or_roots(owner) {
            Some(format!("it belongs to uid {owner}, who could remove other users' records"))
        } else if mode & WRITABLE_BY_ALL != 0 && mode & STICKY == 0 {
            Some("it is not sticky (chmod +t), so anyone could remove another's records".into())
        } else {
            None
        }
    }

    /// Lists the directory, without hidden names. The list is empty if the directory's owner has
    /// removed the directory or made it unreadable.
    pub fn names(&self) -> io::Result<Vec<String>> {
        match unless_absent(self.open_again())? {
            Some(handle) => read_names(&handle),
            None => Ok(Vec::new()),
        }
    }

    /// Opens and lists the subdirectory `name`. Returns `None` if no name in it passes `is_wanted`. That
    /// case takes only four system calls, which matters because every launch looks in every user's directory.
    pub fn list_subdirectory(
        &self,
        name: &str,
        is_wanted: impl Fn(&str) -> bool,
    ) -> io::Result<Option<(Self, Vec<String>)>> {
        let handle = self.open_entry(name, OFlag::O_RDONLY | OFlag::O_DIRECTORY)?;
        let names = read_names(&handle)?;
        if !names.iter().any(|name| is_wanted(name)) {
            return Ok(None);
        }
        Ok(Some((Self { path: self.path.join(name), metadata: handle.metadata()?, handle }, names)))
    }

    /// Opens the file `name` without following a link, and without blocking on a FIFO or a lease.
    /// A file that this call creates has mode 600.
    pub fn open_entry(&self, name: &str, flags: OFlag) -> io::Result<File> {
        let safely = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
        Ok(openat(&self.handle, name, flags | safely, Mode::S_IRUSR | Mode::S_IWUSR)?.into())
    }

    /// Opens a regular file for reading. Returns `None` if the file is missing, unreadable or not a
    /// regular file. Any other failure, such as running out of descriptors, is an error, because a
    /// record that is skipped would make its resources look free.
    pub fn read_entry(&self, name: &str) -> io::Result<Option<(File, Metadata)>> {
        let Some(file) = unless_absent(self.open_entry(name, OFlag::O_RDONLY))? else {
            return Ok(None);
        };
        let metadata = file.metadata()?;
        if metadata.is_file() { Ok(Some((file, metadata))) } else { Ok(None) }
    }

    /// Returns the uid that owns the file `name`, or `None` if the file is missing.
    pub fn owner_of(&self, name: &str) -> Option<u32> {
        fstatat(&self.handle, name, AtFlags::AT_SYMLINK_NOFOLLOW).ok().map(|status| status.st_uid)
    }

    /// Removes the file `name`. A file that is missing or that belongs to another user is no error.
    pub fn remove(&self, name: &str) {
        let _ = unlinkat(&self.handle, name, UnlinkatFlags::NoRemoveDir);
    }

    pub fn handle(&self) -> &File {
        &self.handle
    }
}

/// Reads the names in a newly opened directory, without hidden names. This calls `getdents` directly,
/// because `fdopendir` would add three system calls and a large allocation to each listing.
fn read_names(directory: &File) -> io::Result<Vec<String>> {
    // The buffer is small because each page of stack that is touched after a fork costs a page fault.
    let mut buffer = [MaybeUninit::uninit(); 2048];
    let mut entries = RawDir::new(directory, &mut buffer);
    let mut names = Vec::new();
    while let Some(entry) = entries.next() {
        let entry = match entry {
            // The directory has been removed since it was opened.
            Err(rustix::io::Errno::NOENT) => break,
            entry => entry?,
        };
        if let Ok(name) = entry.file_name().to_str()
            && !name.starts_with('.')
        {
            names.push(name.to_owned());
        }
    }
    Ok(names)
}

fn create_with_parents(path: &Path, mode: u32) -> io::Result<()> {
    if let Some(parent) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o755).create(parent)?;
    }
    DirBuilder::new().recursive(true).mode(mode).create(path)
}

fn open_directory(path: &Path, flags: i32) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECTORY | flags).open(path)
}

/// Turns the errors that another user's file can cause, such as `EACCES` or `ELOOP`, into `None`.
fn unless_absent<T>(opened: io::Result<T>) -> io::Result<Option<T>> {
    use Errno::{EACCES, EAGAIN, ELOOP, ENODEV, ENOENT, ENOTDIR, ENXIO, EPERM};
    match opened {
        Ok(value) => Ok(Some(value)),
        Err(error) => match error.raw_os_error().map(Errno::from_raw) {
            Some(ENOENT | ENOTDIR | EACCES | EPERM | ELOOP | ENXIO | ENODEV | EAGAIN) => Ok(None),
            _ => Err(error),
        },
    }
}

/// Whether the uid `owner` is this process's user or root. Inside a user namespace the machine's
/// root appears as the unmapped uid, so that uid is trusted there too.
fn is_ours_or_roots(owner: u32) -> bool {
    owner == 0 || owner == geteuid().as_raw() || (owner == UNMAPPED_UID && is_in_user_namespace())
}

/// Whether this process is in a user namespace that maps only some of the machine's users.
fn is_in_user_namespace() -> bool {
    let Ok(map) = fs::read_to_string("/proc/self/uid_map") else { return false };
    // A line of `uid_map` ends with how many uids it maps. Outside any namespace, one line maps all.
    map.split_whitespace().nth(2) != Some("4294967295")
}

/// Fails if `ulimit -f` forbids a file of `size` bytes. A write past that limit would not return an
/// error: the kernel would kill the writer with `SIGXFSZ`.
pub fn may_grow_to(size: u64) -> io::Result<()> {
    let (limit, _) = getrlimit(Resource::RLIMIT_FSIZE)?;
    if size <= limit { Ok(()) } else { Err(io::Error::other("`ulimit -f` is too low")) }
}
