//! Where the ledger is: the directory that this user writes, and all those that it reads.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use nix::fcntl::{AtFlags, OFlag};
use nix::unistd::{geteuid, linkat};
use steprun_plan::message::Refusal;

use crate::directory::Directory;
use crate::name::{self, Name};

pub const INSTALLED: &str = "/run/steprun";

/// With nothing installed, each user has a directory in the first of these, and reads everyone's.
/// Not TMPDIR or XDG_RUNTIME_DIR, which differ between processes.
const BASES: [&str; 2] = ["/dev/shm", "/tmp"];
const USER_PREFIX: &str = "steprun-";
const USER_MODE: u32 = 0o755;

/// How many names a user tries for their directory, where others have taken the first.
const MAX_NAMES: usize = 64;

/// Any user can make more, and must not use up our descriptors with them.
const MAX_DIRECTORIES: usize = 256;

/// How the directory that we write came to be the one.
#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    Configured,
    Installed,
    PerUser,
}

pub struct State {
    pub choice: Choice,
    pub path: PathBuf,
    /// The directory that we write. `None` if it is yet to be made.
    home: Option<Rc<Directory>>,
    /// Has each user's directory. `None` with a `state_dir`.
    base: Option<Rc<Directory>>,
    /// Each bears the locks of `locked_claim`. A container may share one and not the other.
    pub lock_directories: Vec<Rc<Directory>>,
    /// Tells this ledger from another on the machine, also after a reboot.
    pub key: String,
    /// Tells this ledger's marks from those of another, even one at the same path in a container.
    pub mark_key: String,
    /// Only a step that is to run makes files.
    may_create: bool,
}

/// A file of the ledger, and where it is.
#[derive(Clone)]
pub struct Entry {
    pub name: Name,
    pub directory: Rc<Directory>,
}

pub fn unusable(path: &Path, error: &io::Error) -> Refusal {
    Refusal::bad_ledger(format!("cannot use the state directory {}: {error}", path.display()))
        .remedy("repair it, or set state_dir in the config to a directory that you can write")
}

fn open_if_there(path: &Path) -> Result<Option<Rc<Directory>>, Refusal> {
    match Directory::open(path.into()) {
        Ok(directory) => Ok(Some(Rc::new(directory))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(unusable(path, &error)),
    }
}

impl State {
    /// Creates nothing.
    pub fn find(configured: Option<&Path>) -> Result<Self, Refusal> {
        let path = configured.unwrap_or(Path::new(INSTALLED));
        let home = open_if_there(path)?;
        let mut state = Self {
            choice: if configured.is_some() { Choice::Configured } else { Choice::Installed },
            path: path.into(),
            lock_directories: home.iter().cloned().collect(),
            home,
            base: None,
            key: String::new(),
            mark_key: String::new(),
            may_create: false,
        };
        if path == Path::new(INSTALLED) {
            // Also beside an installed directory: steps from before it was made may still run.
            state.base = BASES.iter().find_map(|base| open_if_there(base.as_ref()).ok()?);
            state.lock_directories.extend(state.base.clone());
        } else {
            let real = fs::canonicalize(path).unwrap_or_else(|_| path.into());
            // The parent outlasts a removal of the whole directory.
            let parent = real.parent().and_then(|parent| open_if_there(parent).ok()?);
            state.lock_directories.extend(parent);
            state.key = real.to_string_lossy().into();
        }
        if let (Choice::Installed, None, Some(base)) = (state.choice, &state.home, &state.base) {
            (state.path, state.home) = own_directory(base)?;
            state.choice = Choice::PerUser;
        }
        // A container can have the host's processes, and a directory of its own at the same path.
        // The file system tells the two apart, and stays the same if the directory is made anew.
        let holder = match state.choice {
            Choice::PerUser => state.base.as_ref(),
            _ => state.lock_directories.first(),
        };
        let file_system = holder.map_or(0, |directory| directory.metadata.dev());
        state.mark_key = format!("{}@{file_system}", state.key);
        Ok(state)
    }

    /// Finds the same ledger again, and makes our directory if it has been removed.
    pub fn reopen(&self) -> Result<Self, Refusal> {
        Self::create((self.choice == Choice::Configured).then_some(&self.path))
    }

    /// Makes our directory if it is not there.
    pub fn create(configured: Option<&Path>) -> Result<Self, Refusal> {
        let mut state = Self::find(configured)?;
        if state.home.is_none() {
            let mode = match state.choice {
                Choice::PerUser => USER_MODE,
                _ if state.is_shared() => 0o1777,
                _ => 0o700,
            };
            Directory::create(&state.path, mode).map_err(|error| state.unusable(&error))?;
            state = Self::find(configured)?;
        }
        if let Some(home) = state.home.as_ref().filter(|_| state.choice == Choice::PerUser)
            && home.metadata.mode() & 0o777 != USER_MODE
        {
            home.set_mode(USER_MODE).map_err(|error| state.unusable(&error))?;
        }
        Ok(Self { may_create: true, ..state })
    }

    pub fn unusable(&self, error: &io::Error) -> Refusal {
        unusable(&self.path, error)
    }

    pub fn home(&self) -> io::Result<&Rc<Directory>> {
        self.home.as_ref().ok_or(ErrorKind::NotFound.into())
    }

    /// Whether other users' steps are in this ledger. One that root's config names is made so.
    pub fn is_shared(&self) -> bool {
        self.choice == Choice::PerUser
            || self.home.as_ref().map_or(geteuid().is_root(), |home| home.is_shared())
    }

    /// Why another user could remove our records, if one could.
    pub fn weakness(&self) -> Option<String> {
        self.home.as_ref().filter(|_| self.choice != Choice::PerUser)?.weakness()
    }

    /// Ours first. Another user's that cannot be opened is left out: their holds have locks too.
    pub fn directories(&self) -> io::Result<impl Iterator<Item = Rc<Directory>>> {
        let names = self.base.as_ref().map_or(Ok(Vec::new()), |base| base.names())?;
        let others = names.into_iter().filter(|name| is_user_directory(name)).filter_map(|name| {
            let base = self.base.as_ref()?;
            let is_home = self.home.is_some() && base.path.join(&name) == self.path;
            (!is_home).then(|| base.subdirectory(&name).ok().map(Rc::new))?
        });
        Ok(self.home.iter().cloned().chain(others))
    }

    /// Every record, of every job, in order of arrival.
    pub fn entries(&self) -> io::Result<Vec<Entry>> {
        let (mut entries, mut kept_open) = (Vec::new(), 0);
        for directory in self.directories()? {
            let names = match directory.names() {
                Err(_) if directory.path != self.path => continue,
                names => names?,
            };
            let names = names.into_iter().filter_map(|name| Name::parse(&name));
            let records = names.filter(|name| name.kind != name::Kind::WakeFifo);
            let before = entries.len();
            entries.extend(records.map(|name| Entry { name, directory: directory.clone() }));
            kept_open += usize::from(entries.len() > before);
            if kept_open == MAX_DIRECTORIES {
                break;
            }
        }
        entries.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(entries)
    }

    /// A file that all the ledger's users can write.
    pub fn open_communal(&self, name: &str, flags: OFlag) -> io::Result<File> {
        let (directory, name) = match self.base.as_ref().filter(|_| self.choice == Choice::PerUser)
        {
            Some(base) => (base, format!("{USER_PREFIX}{name}")),
            None => (self.home()?, name.into()),
        };
        open_communal_in(directory, &name, flags, self.may_create)
    }
}

/// Opens a file in `directory` that all users can write.
pub fn open_communal_in(
    directory: &Directory,
    name: &str,
    flags: OFlag,
    may_create: bool,
) -> io::Result<File> {
    // Never with O_CREAT, which fs.protected_regular refuses on another user's file.
    let file = match directory.open_entry(name, flags) {
        Err(error) if error.kind() == ErrorKind::NotFound && may_create => {
            create_communal(directory, name).and_then(|()| directory.open_entry(name, flags))
        }
        opened => opened,
    }?;
    // Were it a hard link, it would be to a file that anyone could have written anyway.
    let metadata = file.metadata()?;
    let is_open_to_all = metadata.is_file() && metadata.mode() & 0o777 == 0o666;
    if is_open_to_all { Ok(file) } else { Err(ErrorKind::InvalidData.into()) }
}

/// Under another name first, so that no step finds it before its mode is set.
fn create_communal(directory: &Directory, name: &str) -> io::Result<()> {
    let (draft, at) = (format!("{name}.{}", name::now()), directory.handle());
    let file = directory.open_entry(&draft, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
    if file.set_permissions(Permissions::from_mode(0o666)).is_ok() {
        let _ = linkat(at, draft.as_str(), at, name, AtFlags::empty());
    }
    directory.remove(&draft);
    Ok(())
}

fn is_user_directory(name: &str) -> bool {
    name.strip_prefix(USER_PREFIX).is_some_and(name::is_id)
}

/// The first of our names that is free or ours. Another user may have taken one, or be our uid in
/// another user namespace.
fn own_directory(base: &Directory) -> Result<(PathBuf, Option<Rc<Directory>>), Refusal> {
    let first = format!("{USER_PREFIX}{}", geteuid());
    let others = (1..MAX_NAMES).map(|attempt| format!("{first}.{attempt}"));
    for name in [first.clone()].into_iter().chain(others) {
        match base.subdirectory(&name) {
            Ok(ours) if ours.is_ours() => return Ok((ours.path.clone(), Some(Rc::new(ours)))),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Ok((base.path.join(name), None));
            }
            _ => {}
        }
    }
    Err(unusable(&base.path.join(first), &io::Error::other("it is not a directory of ours")))
}
