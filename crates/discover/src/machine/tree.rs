//! Reading sysfs and procfs, this machine's or a recording, in as few system calls as can be.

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
/// Far more than any file or directory that we read has on a real machine.
const MAX_BYTES: usize = 4 << 20;
const MAX_ENTRIES: usize = 1 << 16;

/// A directory. Paths are resolved from its descriptor, so the way to it is walked only once.
pub struct Tree {
    /// `None` is this machine's root.
    fd: Option<OwnedFd>,
    /// For messages. It ends in a slash.
    path: String,
    pub live: bool,
}

impl Tree {
    pub fn live() -> Self {
        Self { fd: None, path: "/".into(), live: true }
    }

    pub fn recorded(root: &Path) -> Result<Self> {
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let fd = openat(AT_FDCWD, root, flags, Mode::empty()).map_err(io::Error::from)?;
        Ok(Self { fd: Some(fd), path: String::new(), live: false })
    }

    pub fn path_of(&self, path: &str) -> String {
        format!("{}{path}", self.path)
    }

    pub fn directory(&self, path: &str) -> Result<Option<Self>> {
        let fd = self.open(path, OFlag::O_PATH | OFlag::O_DIRECTORY)?;
        Ok(fd.map(|fd| Self { fd: Some(fd), path: self.path_of(path) + "/", live: self.live }))
    }

    /// Where a symbolic link points, as it is written.
    pub fn link(&self, path: &str) -> Option<String> {
        self.at(path, |fd, path| nix::fcntl::readlinkat(fd, path)).ok()?.into_string().ok()
    }

    pub fn has(&self, path: &str) -> bool {
        self.at(path, |fd, path| faccessat(fd, path, AccessFlags::F_OK, AtFlags::empty())).is_ok()
    }

    /// The names in a directory, in no order; none if it is not there.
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

    /// The numbers N for which a directory has `prefix`N, ascending.
    pub fn numbered(&self, path: &str, prefix: &str) -> Result<Vec<u32>> {
        let number = |name: &String| name.strip_prefix(prefix)?.parse().ok();
        let mut numbers: Vec<u32> = self.list(path)?.iter().filter_map(number).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// A file that the kernel hands over whole, so that a short read is its end.
    pub fn text(&self, path: &str) -> Result<Option<String>> {
        self.read_until(path, |count| count < PAGE)
    }

    /// A file that the kernel hands over a few records at a time.
    pub fn records(&self, path: &str) -> Result<Option<String>> {
        self.read_until(path, |count| count == 0)
    }

    pub fn required(&self, path: &str) -> Result<String> {
        self.text(path)?.with_context(|| self.missing(path))
    }

    pub fn missing(&self, path: &str) -> String {
        format!("{} is missing", self.path_of(path))
    }

    /// A set that the kernel gives both as a list and as a mask. Recordings may have only one.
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
        let parse = |text: String| text.parse().map_err(anyhow::Error::msg);
        self.text(path)?.map(parse).transpose().with_context(|| self.path_of(path))
    }

    fn read_until(&self, path: &str, is_last: fn(usize) -> bool) -> Result<Option<String>> {
        let Some(fd) = self.open(path, OFlag::empty())? else { return Ok(None) };
        let (mut bytes, mut page) = (Vec::new(), [0; PAGE]);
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
        // A recording could hold a FIFO.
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

/// The value on the line of `text` that starts with `key`, which includes its separator.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(key)).map(str::trim)
}
