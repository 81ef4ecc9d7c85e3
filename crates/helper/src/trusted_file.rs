//! Opens a config file that nobody but root can have changed or replaced.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{AT_FDCWD, OFlag, openat, readlinkat};
use nix::sys::stat::Mode;
use steprun_cgroup::obstacle;

/// The kernel's own limit on the symbolic links in one path.
const MAX_LINKS: usize = 40;

/// Opens `config` for reading, if only root can change the file and everything on the way to it.
///
/// Whoever can replace a directory or a link on the way to a file can replace the file. So the path
/// is followed one name at a time, and each name is checked through a descriptor. What has been
/// checked is then what is used, whatever is renamed meanwhile.
pub fn open(config: &Path) -> Result<File> {
    // `O_PATH` opens a file of any kind with no side effect, and with `O_NOFOLLOW` opens a link itself.
    let only_look = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let mut remaining = std::path::absolute(config).with_context(|| unreadable(config))?;
    let mut directory = File::from(openat(AT_FDCWD, "/", only_look, Mode::empty())?);
    let mut directory_path = PathBuf::new();
    let mut links = 0;
    loop {
        // The first name of an absolute path is `/`, for which `openat` ignores the directory.
        let mut names = remaining.components();
        let name = names.next().with_context(|| unreadable(config))?.as_os_str();
        let rest = names.as_path();
        let path = directory_path.join(name);
        let found = openat(&directory, name, only_look, Mode::empty())
            .with_context(|| unreadable(config))?;
        let found = File::from(found);
        ensure_only_root_can_change(&found, &path, config)?;

        if found.metadata()?.is_symlink() {
            // Go on walking the path through the symbolic link's target, starting from the link's
            // directory.
            links += 1;
            ensure!(links <= MAX_LINKS, "{}: too many symbolic links", unreadable(config));
            remaining = Path::new(&readlinkat(&found, "")?).join(rest);
        } else if rest.as_os_str().is_empty() {
            // The path's last name is the config file itself. Opening it for reading looks the name
            // up again, so its owner and mode are checked again.
            let for_reading = OFlag::O_RDONLY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
            let file = openat(&directory, name, for_reading, Mode::empty());
            let file = File::from(file.with_context(|| unreadable(config))?);
            ensure_only_root_can_change(&file, &path, config)?;
            return Ok(file);
        } else {
            directory = found;
            directory_path = path;
            remaining = rest.to_owned();
        }
    }
}

fn unreadable(config: &Path) -> String {
    format!("cannot read {}", config.display())
}

/// Fails if a user other than root owns `opened`, or can write to it. `opened` is the file,
/// directory or link at `path`, on the way to `config`.
fn ensure_only_root_can_change(opened: &File, path: &Path, config: &Path) -> Result<()> {
    let metadata = opened.metadata()?;
    // In a sticky directory such as /tmp, others cannot replace root's entries. A link's mode
    // means nothing. An ACL that lets another user write shows in the group's bits of the mode.
    let is_sticky = metadata.is_dir() && metadata.mode() & libc::S_ISVTX != 0;
    let others_can_write = metadata.mode() & 0o022 != 0 && !metadata.is_symlink() && !is_sticky;
    if metadata.uid() == 0 && !others_can_write {
        return Ok(());
    }
    let cause = format!(
        "root does not trust the config file {}: someone other than root can change {}",
        config.display(),
        path.display()
    );
    Ok(obstacle(cause, "give it to root, and take away others' right to write it")?)
}
