//! The files that `-o`, `-e` and `-i` name. A launch that fails leaves them as it found them.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::RawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use steprun_sys::descriptor::{duplicate, is_passed_on, is_writable, set_blocking};

use crate::spec::OpenMode;

/// Until it is committed, dropping this removes the files and directories that it made.
#[derive(Default)]
pub struct OutputFiles {
    created: Vec<PathBuf>,
    directories: Vec<PathBuf>,
    to_empty: Vec<PathBuf>,
    /// Earlier output that was moved aside: where it is, and where it was.
    moved: Vec<(PathBuf, PathBuf)>,
}

impl OutputFiles {
    /// Always for appending, so that tasks and steps that share a file never write over each other.
    pub fn open(&mut self, path: &Path, mode: OpenMode) -> Result<File> {
        // Opening /dev/stdout anew would empty the job's log, or write over it.
        let passed = descriptor_named(path).filter(|&number| is_passed_on(number));
        if let Some(stream) =
            passed.map(duplicate).transpose()?.filter(|stream| is_writable(stream))
        {
            return Ok(stream);
        }
        if mode == OpenMode::KeepBeside {
            let moved = move_aside(path);
            self.moved.extend(moved.with_context(|| {
                format!("cannot keep the earlier output in {} beside it", path.display())
            })?);
        }
        let missing =
            path.ancestors().skip(1).take_while(|it| *it != Path::new("") && !it.exists());
        for directory in Vec::from_iter(missing).into_iter().rev() {
            // If this fails, so does the opening, unless another step has just made it.
            self.directories.extend(fs::create_dir(directory).ok().map(|()| directory.into()));
        }
        let opened = match open(OpenOptions::new().append(true).create_new(true), path) {
            Ok(file) => {
                self.created.push(path.into());
                Ok(file)
            }
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                open(OpenOptions::new().append(true).create(true), path)
            }
            Err(error) => Err(error),
        };
        let file = opened.map_err(|error| {
            let remedy = match error.raw_os_error() {
                Some(libc::ENOENT) => "\nits directory cannot be made",
                Some(libc::ENXIO) => "\nif it is a named pipe, start its reader first",
                _ => "",
            };
            anyhow!("cannot write to {}: {error}{remedy}", path.display())
        })?;
        let found = file.metadata()?;
        if mode == OpenMode::Truncate && found.is_file() && found.len() > 0 {
            self.to_empty.push(path.into());
        }
        Ok(file)
    }

    /// The tasks are about to run.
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

/// Renames a file that is not empty to the first free name of `NAME.try1`, `NAME.try2` and so on.
/// Returns the new name and the old, with symbolic links resolved.
fn move_aside(path: &Path) -> io::Result<Option<(PathBuf, PathBuf)>> {
    if !path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0) {
        return Ok(None);
    }
    // The other nodes of the step do the same at the same time. The first to get the lock moves
    // the file, and the others then find that the name leads to a new one.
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

pub fn open_input(path: &Path) -> Result<File> {
    let file = open(OpenOptions::new().read(true), path).and_then(|file| {
        if file.metadata()?.is_dir() { Err(ErrorKind::IsADirectory.into()) } else { Ok(file) }
    });
    file.with_context(|| format!("cannot read {}", path.display()))
}

/// Never waits for the other end of a named pipe, which may be waiting for the tasks.
fn open(options: &mut OpenOptions, path: &Path) -> io::Result<File> {
    if descriptor_named(path).is_some_and(|number| !is_passed_on(number)) {
        return Err(io::Error::other("no such descriptor was passed to the step"));
    }
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    set_blocking(&file, true)?;
    Ok(file)
}

fn descriptor_named(path: &Path) -> Option<RawFd> {
    let streams = (0..).zip(["/dev/stdin", "/dev/stdout", "/dev/stderr"]);
    let stream = streams.filter(|(_, name)| path == Path::new(name)).map(|(number, _)| number);
    let listed = |list| path.strip_prefix(list).ok()?.to_str()?.parse().ok();
    stream.chain(["/dev/fd", "/proc/self/fd"].into_iter().filter_map(listed)).next()
}
