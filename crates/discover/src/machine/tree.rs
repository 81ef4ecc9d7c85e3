//! Reads sysfs and procfs, either this machine's or a recorded copy, with as few system calls as
//! possible.
//!
//! The `procfs` crate does not serve here, since it reads neither sysfs, nor the GPU drivers'
//! files, nor a recording.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{AccessFlags, faccessat, read};
use steprun_plan::units::CpuSet;

const PAGE: usize = 4096;
// The limits on a file's size and a directory's entries guard against a hostile copy of sysfs and
// procfs. They are far above anything on a real machine.
const MAX_BYTES: usize = 4 << 20;
const MAX_ENTRIES: usize = 1 << 16;

/// A directory under which files are read. Paths are resolved from the directory's descriptor, so
/// the kernel walks the way to the directory only once.
pub struct Tree {
    /// The open directory. `None` stands for this machine's root directory.
    fd: Option<OwnedFd>,
    /// The path by which messages name the directory that sysfs and procfs are read under. It is
    /// empty or ends in a slash.
    path: String,
    /// Whether the files are this machine's own, and not a recorded copy of sysfs and procfs.
    pub live: bool,
}

impl Tree {
    pub fn live() -> Self {
        Self { fd: None, path: "/".into(), live: true }
    }

    /// Opens a directory that holds copies of another machine's `sys` and `proc`.
    pub fn recorded(root: &Path) -> Result<Self> {
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let fd = openat(AT_FDCWD, root, flags, Mode::empty()).map_err(io::Error::from)?;
        Ok(Self { fd: Some(fd), path: String::new(), live: false })
    }

    /// Returns the path by which messages refer to a file under this directory.
    pub fn path_of(&self, path: &str) -> String {
        format!("{}{path}", self.path)
    }

    pub fn directory(&self, path: &str) -> Result<Option<Self>> {
        let fd = self.open(path, OFlag::O_PATH | OFlag::O_DIRECTORY)?;
        Ok(fd.map(|fd| Self { fd: Some(fd), path: self.path_of(path) + "/", live: self.live }))
    }

    /// Returns the target of a symbolic link, without resolving that target.
    pub fn link(&self, path: &str) -> Option<String> {
        self.at(path, |fd, path| nix::fcntl::readlinkat(fd, path)).ok()?.into_string().ok()
    }

    pub fn has(&self, path: &str) -> bool {
        self.at(path, |fd, path| faccessat(fd, path, AccessFlags::F_OK, AtFlags::empty())).is_ok()
    }

    /// Returns the names in a directory, unsorted. A directory that does not exist has no names.
    pub fn list(&self, path: &str) -> Result<Vec<String>> {
        let Some(fd) = self.open(path, OFlag::O_DIRECTORY)? else { return Ok(Vec::new()) };
        let mut names = Vec::new();
        for entry in Dir::from_fd(fd).map_err(|errno| self.failure(path, errno))? {
            let entry = entry.map_err(|errno| self.failure(path, errno))?;
            let name = entry.file_name().to_string_lossy();
            if !name.starts_with('.') {
                names.push(name.into_owned());
            }
            ensure!(names.len() <= MAX_ENTRIES, "{} has too many entries", self.path_of(path));
        }
        Ok(names)
    }

    /// Returns, in ascending order, each number N for which the directory has an entry named
    /// `prefix` followed by N.
    pub fn numbered(&self, path: &str, prefix: &str) -> Result<Vec<u32>> {
        let names = self.list(path)?;
        let mut numbers: Vec<u32> =
            names.iter().filter_map(|name| name.strip_prefix(prefix)?.parse().ok()).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// Reads a file that holds one decimal number. Returns `None` if that fails for any reason.
    pub fn number(&self, path: &str) -> Option<u64> {
        self.text(path).ok()??.parse().ok()
    }

    /// Reads a file that the kernel returns in one piece, as it does sysfs attributes. A short read
    /// is taken to be the end, which saves a system call. Returns `None` if the file does not
    /// exist.
    pub fn text(&self, path: &str) -> Result<Option<String>> {
        self.read_until(path, |count| count < PAGE)
    }

    /// Reads a file that the kernel returns a few records at a time, such as `/proc/devices`.
    /// Returns `None` if the file does not exist.
    pub fn records(&self, path: &str) -> Result<Option<String>> {
        self.read_until(path, |count| count == 0)
    }

    /// Reads a file as [`Self::text`] does, but fails if the file does not exist.
    pub fn required(&self, path: &str) -> Result<String> {
        self.text(path)?.with_context(|| self.missing(path))
    }

    /// Returns the message for a file that does not exist.
    pub fn missing(&self, path: &str) -> String {
        format!("{} is missing", self.path_of(path))
    }

    /// Reads a set of CPUs that sysfs offers in two files, as a list and as a mask. The mask is
    /// read only if the list is missing, as it can be in a recorded copy of sysfs.
    pub fn cpus(&self, directory: &str, [list, mask]: [&str; 2]) -> Result<Option<CpuSet>> {
        if let Some(cpus) = self.cpu_list(&format!("{directory}/{list}"))? {
            return Ok(Some(cpus));
        }
        let path = format!("{directory}/{mask}");
        let Some(text) = self.text(&path)? else { return Ok(None) };
        match CpuSet::from_mask(&text.replace(',', "")) {
            Ok(cpus) => Ok(Some(cpus)),
            Err(_) => bail!("{} is not a mask of CPUs", self.path_of(&path)),
        }
    }

    pub fn cpu_list(&self, path: &str) -> Result<Option<CpuSet>> {
        let Some(text) = self.text(path)? else { return Ok(None) };
        text.parse().map(Some).map_err(anyhow::Error::msg).with_context(|| self.path_of(path))
    }

    fn read_until(&self, path: &str, is_last: fn(usize) -> bool) -> Result<Option<String>> {
        let Some(fd) = self.open(path, OFlag::empty())? else { return Ok(None) };
        let mut bytes = Vec::new();
        let mut page = [0; PAGE];
        loop {
            let count = read(&fd, &mut page).map_err(|errno| self.failure(path, errno))?;
            bytes.extend_from_slice(&page[..count]);
            ensure!(bytes.len() <= MAX_BYTES, "{} is too large", self.path_of(path));
            if is_last(count) {
                // Old kernels end some files with a NUL.
                let text = String::from_utf8_lossy(&bytes);
                return Ok(Some(text.trim_matches(['\0', '\n', '\r', ' ']).to_owned()));
            }
        }
    }

    fn open(&self, path: &str, mut flags: OFlag) -> Result<Option<OwnedFd>> {
        // A recorded copy of sysfs could contain a FIFO, and opening that must not block.
        flags.set(OFlag::O_NONBLOCK, !self.live);
        flags |= OFlag::O_CLOEXEC | OFlag::O_NOCTTY;
        match self.at(path, |fd, path| openat(fd, path, flags, Mode::empty())) {
            Ok(fd) => Ok(Some(fd)),
            Err(Errno::ENOENT) => Ok(None),
            Err(errno) => Err(self.failure(path, errno)),
        }
    }

    fn at<T>(&self, path: &str, call: impl FnOnce(BorrowedFd<'_>, &str) -> T) -> T {
        match &self.fd {
            Some(fd) => call(fd.as_fd(), path),
            None => call(AT_FDCWD, &self.path_of(path)),
        }
    }

    fn failure(&self, path: &str, errno: Errno) -> anyhow::Error {
        anyhow::Error::new(io::Error::from(errno))
            .context(format!("cannot read {}", self.path_of(path)))
    }
}

/// Returns the rest of the first line of `text` that starts with `key`, trimmed. The key must
/// include its separator, as `Model:` does.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(key)).map(str::trim)
}
