//! Opens the files that `-o`, `-e` and `-i` name. A launch that fails leaves the files as it found
//! them.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::RawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use steprun_plan::message::Refusal;
use steprun_sys::descriptor::{duplicate, is_passed_on, is_writable, set_blocking};

use crate::spec::OpenMode;

/// The changes made so far to a step's output files. Dropping this value before [`Self::commit`]
/// undoes them.
#[derive(Default)]
pub struct OutputFiles {
    created: Vec<PathBuf>,
    directories: Vec<PathBuf>,
    /// The existing files that are to be truncated, which is put off until the tasks are sure to
    /// start.
    to_empty: Vec<PathBuf>,
    /// Files with earlier output that were renamed: the new path, and the original path.
    moved: Vec<(PathBuf, PathBuf)>,
}

impl OutputFiles {
    /// Opens an output file. It is always opened with `O_APPEND`, so that tasks and steps that share
    /// a file never write over each other.
    pub fn open(&mut self, path: &Path, mode: OpenMode) -> Result<File> {
        // Opening /dev/stdout again would truncate the batch job's log, or write over it.
        if let Some(number) = descriptor_named(path)
            && is_passed_on(number)
        {
            let stream = duplicate(number)?;
            if is_writable(&stream) {
                return Ok(stream);
            }
        }
        if mode == OpenMode::KeepBeside {
            let moved = move_aside(path).with_context(|| {
                format!("cannot keep the earlier output in {} beside it", path.display())
            })?;
            self.moved.extend(moved);
        }
        self.create_directories_for(path);
        let file = self.create_or_open(path).map_err(|error| cannot_write(path, &error))?;
        let found = file.metadata()?;
        if mode == OpenMode::Truncate && found.is_file() && found.len() > 0 {
            self.to_empty.push(path.into());
        }
        Ok(file)
    }

    /// Makes the missing directories above a file. A failure is left for the opening of the file to
    /// report, since it may only mean that another step has just made the same directory.
    fn create_directories_for(&mut self, path: &Path) {
        let parents = path.ancestors().skip(1);
        let missing: Vec<&Path> =
            parents.take_while(|parent| *parent != Path::new("") && !parent.exists()).collect();
        for directory in missing.into_iter().rev() {
            if fs::create_dir(directory).is_ok() {
                self.directories.push(directory.into());
            }
        }
    }

    /// Opens a file for appending, and remembers it if it had to be created.
    fn create_or_open(&mut self, path: &Path) -> io::Result<File> {
        match open(OpenOptions::new().append(true).create_new(true), path) {
            Ok(file) => {
                self.created.push(path.into());
                Ok(file)
            }
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                open(OpenOptions::new().append(true).create(true), path)
            }
            Err(error) => Err(error),
        }
    }

    /// Truncates the files that are to start empty, and keeps all other changes. Call this just
    /// before the tasks are released.
    pub fn commit(&mut self) -> Result<()> {
        for path in &self.to_empty {
            nix::unistd::truncate(path, 0)
                .with_context(|| format!("cannot empty {}", path.display()))?;
        }
        self.created.clear();
        self.directories.clear();
        self.moved.clear();
        Ok(())
    }
}

impl Drop for OutputFiles {
    fn drop(&mut self) {
        for path in &self.created {
            let _ = fs::remove_file(path);
        }
        for (kept, original) in &self.moved {
            let _ = fs::rename(kept, original);
        }
        for directory in self.directories.iter().rev() {
            let _ = fs::remove_dir(directory);
        }
    }
}

fn cannot_write(path: &Path, error: &io::Error) -> Refusal {
    let refusal = Refusal::cannot_start(format!("cannot write to {}: {error}", path.display()));
    match error.raw_os_error() {
        Some(libc::ENOENT) => refusal.detail("its directory cannot be made"),
        Some(libc::ENXIO) => refusal.remedy("if it is a named pipe, start its reader first"),
        _ => refusal,
    }
}

/// Renames a file that is not empty to the first free name of `NAME.try1`, `NAME.try2` and so on.
/// Returns the new name and the old, with symbolic links resolved.
fn move_aside(path: &Path) -> io::Result<Option<(PathBuf, PathBuf)>> {
    if !path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0) {
        return Ok(None);
    }
    // The step's other nodes try to rename the same output file at the same time. The first to get
    // the lock renames it, and the others then find that the path leads to a new file.
    let Ok(file) = File::options().append(true).open(path) else { return Ok(None) };
    let _ = file.lock();
    let locked = file.metadata()?;
    let is_unmoved = path.metadata().is_ok_and(|now| now.ino() == locked.ino());
    if !is_unmoved || locked.len() == 0 {
        return Ok(None);
    }
    let original = path.canonicalize()?;
    let mut number = 1;
    loop {
        let mut kept = original.clone().into_os_string();
        kept.push(format!(".try{number}"));
        if fs::symlink_metadata(&kept).is_err() {
            fs::rename(&original, &kept)?;
            return Ok(Some((kept.into(), original)));
        }
        number += 1;
    }
}

/// Opens the file of `-i`, which must not be a directory.
pub fn open_input(path: &Path) -> Result<File> {
    let file = open(OpenOptions::new().read(true), path).and_then(|file| {
        if file.metadata()?.is_dir() { Err(ErrorKind::IsADirectory.into()) } else { Ok(file) }
    });
    file.with_context(|| format!("cannot read {}", path.display()))
}

/// Opens a file without waiting for the other end of a FIFO, whose process may itself be waiting
/// for the tasks. A path such as `/dev/fd/7` may name only a descriptor that the user passed to
/// steprun.
fn open(options: &mut OpenOptions, path: &Path) -> io::Result<File> {
    if descriptor_named(path).is_some_and(|number| !is_passed_on(number)) {
        return Err(io::Error::other("no such descriptor was passed to the step"));
    }
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    set_blocking(&file, true)?;
    Ok(file)
}

/// Returns the descriptor that a path such as `/dev/stdout` or `/dev/fd/7` stands for.
fn descriptor_named(path: &Path) -> Option<RawFd> {
    for (number, name) in [(0, "/dev/stdin"), (1, "/dev/stdout"), (2, "/dev/stderr")] {
        if path == Path::new(name) {
            return Some(number);
        }
    }
    let name = path.strip_prefix("/dev/fd").or_else(|_| path.strip_prefix("/proc/self/fd")).ok()?;
    name.to_str()?.parse().ok()
}
