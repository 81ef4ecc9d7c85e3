//! Finds and opens the state directory, where this user's steps record the resources that they hold
//! or wait for, and the directories with other users' records.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use nix::fcntl::{AtFlags, OFlag};
use nix::unistd::{geteuid, linkat};
use steprun_plan::message::Refusal;

use crate::directory::Directory;
use crate::name::{self, Kind, Name};

/// The state directory that the packages install for all users.
pub const INSTALLED: &str = "/run/steprun";

/// Where no state directory is installed, each user has a directory in the first of these places that
/// exists. `TMPDIR` and `XDG_RUNTIME_DIR` would not do, because they differ between processes.
const BASES: [&str; 2] = ["/dev/shm", "/tmp"];
const USER_PREFIX: &str = "steprun-";
const USER_MODE: u32 = 0o755;

/// How many names a user tries for a state directory of their own, if other users have taken the
/// usual name.
const MAX_NAMES: usize = 64;

/// The most state directories that a process reading the ledger keeps open. Without a limit, a user
/// could create enough directories to use up the reader's descriptors.
const MAX_DIRECTORIES: usize = 256;

/// Which kind of state directory is in use.
#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    /// The directory that `state_dir` names in the config.
    Configured,
    /// `/run/steprun`, which all users write.
    Installed,
    /// `/dev/shm/steprun-UID`. Each user writes their own directory and reads everyone's.
    PerUser,
}

/// The open directories of one ledger.
pub struct State {
    pub choice: Choice,
    /// The path of the directory that this user writes steps' records in.
    pub path: PathBuf,
    /// The open directory in which this user writes steps' records, or `None` if the directory does
    /// not exist yet.
    home: Option<Rc<Directory>>,
    /// `/dev/shm` or `/tmp`, which contains each user's directory. `None` if `state_dir` is configured.
    base: Option<Rc<Directory>>,
    /// The directories in which a step locks one byte to show that it is running: the state
    /// directory, which a container may share, and a directory that outlasts the removal of the
    /// state directory.
    pub lock_directories: Vec<Rc<Directory>>,
    /// Text that tells this ledger from any other ledger on the machine, even after a reboot.
    pub key: String,
    /// Text that goes into the numbers that identify the processes of this ledger's steps. Unlike
    /// `key`, the text differs from that of a container's private ledger at the same path.
    pub mark_key: String,
    /// False for a process that only reads the ledger, and so must create no file.
    may_create: bool,
}

/// The name of the file that is a step's record in the ledger, and the directory that contains the
/// file.
#[derive(Clone)]
pub struct RecordPath {
    pub name: Name,
    pub directory: Rc<Directory>,
}

impl RecordPath {
    /// Removes a step's record from the ledger, and the FIFO beside it, as far as this process has
    /// the right to.
    pub fn remove(&self) {
        if self.name.kind != Kind::Runs {
            self.directory.remove(&self.name.with_kind(Kind::WakeFifo).to_string());
        }
        self.directory.remove(&self.name.to_string());
    }

    /// Returns the uid that owns a step's record in the ledger, or `None` if the file is gone.
    pub fn owner(&self) -> Option<u32> {
        self.directory.owner_of(&self.name.to_string())
    }
}

/// Makes the refusal for a state directory that cannot be read or written.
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
    /// Opens the ledger's directories for reading, and creates nothing. `configured` is `state_dir`.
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
            // The users' own state directories are read even if /run/steprun exists, because steps
            // that started before that directory was installed may still be running.
            state.base = BASES.iter().find_map(|base| open_if_there(base.as_ref()).ok()?);
            state.lock_directories.extend(state.base.clone());
        } else {
            let real_path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
            let parent = real_path.parent().and_then(|parent| open_if_there(parent).ok()?);
            state.lock_directories.extend(parent);
            state.key = real_path.to_string_lossy().into();
        }
        if let (Choice::Installed, None, Some(base)) = (state.choice, &state.home, &state.base) {
            (state.path, state.home) = own_directory(base)?;
            state.choice = Choice::PerUser;
        }
        // A container can see the host's processes and still have a private directory at the same
        // path. The device number tells the two ledgers apart, and survives `rm -r` of the directory.
        let device = state.lock_directories.first().map_or(0, |directory| directory.metadata.dev());
        state.mark_key = state.mark_key_on(device);
        Ok(state)
    }

    fn mark_key_on(&self, device: u64) -> String {
        format!("{}@{device}", self.key)
    }

    /// Returns each `mark_key`, the text that is hashed into the number identifying a step's
    /// processes, that a running step of this ledger may have. A step that started before
    /// `/run/steprun` was installed or removed has the key of the directory that was in use then.
    pub fn mark_keys_in_use(&self) -> BTreeSet<String> {
        let mut keys = BTreeSet::from([self.mark_key.clone()]);
        let Some(base) = &self.base else { return keys };
        keys.insert(self.mark_key_on(base.metadata.dev()));
        if self.choice == Choice::PerUser
            && let Some(parent) = Path::new(INSTALLED).parent()
            && let Ok(parent) = fs::metadata(parent)
        {
            keys.insert(self.mark_key_on(parent.dev()));
        }
        keys
    }

    /// Opens the ledger's directories for a step that will write a record, and creates this user's
    /// directory if it is missing.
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
        if state.choice == Choice::PerUser
            && let Some(home) = &state.home
            && home.metadata.mode() & 0o777 != USER_MODE
        {
            home.set_mode(USER_MODE).map_err(|error| state.unusable(&error))?;
        }
        Ok(Self { may_create: true, ..state })
    }

    /// Opens the same ledger again, and creates this user's directory if it has been removed.
    pub fn reopen(&self) -> Result<Self, Refusal> {
        Self::create(self.configured_path())
    }

    /// Opens the same ledger again for reading, and creates nothing.
    pub fn find_again(&self) -> Result<Self, Refusal> {
        Self::find(self.configured_path())
    }

    fn configured_path(&self) -> Option<&Path> {
        if self.choice == Choice::Configured { Some(&self.path) } else { None }
    }

    /// False if the state directory has been removed or replaced since it was opened, or if
    /// `/run/steprun` has been installed meanwhile.
    pub fn is_current(&self) -> bool {
        if self.choice == Choice::PerUser && Path::new(INSTALLED).exists() {
            return false;
        }
        self.home.as_ref().is_some_and(|home| home.is_still_at_its_path())
    }

    pub fn unusable(&self, error: &io::Error) -> Refusal {
        unusable(&self.path, error)
    }

    /// Returns the directory that this user writes records in.
    pub fn home(&self) -> io::Result<&Rc<Directory>> {
        self.home.as_ref().ok_or(ErrorKind::NotFound.into())
    }

    /// Whether other users' steps are in this ledger. A configured directory that does not exist yet
    /// will be shared if root creates the directory.
    pub fn is_shared(&self) -> bool {
        match &self.home {
            _ if self.choice == Choice::PerUser => true,
            Some(home) => home.is_shared(),
            None => geteuid().is_root(),
        }
    }

    /// Explains how another user could remove this user's records. `None` if no user could.
    pub fn weakness(&self) -> Option<String> {
        if self.choice == Choice::PerUser { None } else { self.home.as_ref()?.weakness() }
    }

    /// Opens each directory that may contain records, beginning with this user's directory. Another
    /// user's directory that cannot be opened is left out.
    pub fn directories(&self) -> io::Result<impl Iterator<Item = Rc<Directory>>> {
        let others = self
            .other_users_directory_names()?
            .into_iter()
            .filter_map(|name| self.base.as_ref()?.subdirectory(&name).ok().map(Rc::new));
        Ok(self.home.iter().cloned().chain(others))
    }

    /// Returns the names, in `/dev/shm` or `/tmp`, of the state directories that this user does not write.
    fn other_users_directory_names(&self) -> io::Result<Vec<String>> {
        let Some(base) = &self.base else { return Ok(Vec::new()) };
        let mut names = base.names()?;
        names.retain(|name| name.strip_prefix(USER_PREFIX).is_some_and(name::is_id));
        if self.home.is_some() {
            names.retain(|name| base.path.join(name) != self.path);
        }
        Ok(names)
    }

    /// Lists the ledger's records of every job's steps, in the order in which their steps arrived.
    pub fn records(&self) -> io::Result<Vec<RecordPath>> {
        self.records_of(&[Kind::Waits, Kind::Holds, Kind::Runs])
    }

    /// Like [`Self::records`], for only the records of these `kinds`.
    pub fn records_of(&self, kinds: &[Kind]) -> io::Result<Vec<RecordPath>> {
        let mut listed = Vec::new();
        if let Some(home) = &self.home {
            listed.push((home.clone(), home.names()?));
        }
        for directory_name in self.other_users_directory_names()? {
            if listed.len() < MAX_DIRECTORIES
                && let Some(base) = &self.base
                && let Ok(Some((directory, names))) = base
                    .list_subdirectory(&directory_name, |name| record_name(name, kinds).is_some())
            {
                listed.push((Rc::new(directory), names));
            }
        }
        let mut records = Vec::new();
        for (directory, names) in listed {
            for name in names.iter().filter_map(|name| record_name(name, kinds)) {
                records.push(RecordPath { name, directory: directory.clone() });
            }
        }
        records.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(records)
    }

    /// Opens a file that all users of the ledger can write, such as the counter of step ids.
    pub fn open_communal(&self, name: &str, flags: OFlag) -> io::Result<File> {
        match (self.choice, &self.base) {
            (Choice::PerUser, Some(base)) => {
                open_communal_in(base, &format!("{USER_PREFIX}{name}"), flags, self.may_create)
            }
            _ => open_communal_in(self.home()?, name, flags, self.may_create),
        }
    }
}

/// Parses the name of a step's record in the ledger. Returns `None` for a record that is not of one of
/// these `kinds`, and for any other file.
fn record_name(file_name: &str, kinds: &[Kind]) -> Option<Name> {
    if kinds.contains(&Kind::of(file_name)?) { Name::parse(file_name) } else { None }
}

/// Opens the file `name` in `directory`, provided that the file has mode 666.
pub fn open_communal_in(
    directory: &Directory,
    name: &str,
    flags: OFlag,
    may_create: bool,
) -> io::Result<File> {
    // O_CREAT is not used, because fs.protected_regular refuses that flag on another user's file.
    let file = match directory.open_entry(name, flags) {
        Err(error) if error.kind() == ErrorKind::NotFound && may_create => {
            create_communal(directory, name)?;
            directory.open_entry(name, flags)?
        }
        opened => opened?,
    };
    // The file must have mode 666, so a hard link that another user has planted is harmless: anyone
    // could write its target anyway.
    let metadata = file.metadata()?;
    let is_open_to_all = metadata.is_file() && metadata.mode() & 0o777 == 0o666;
    if is_open_to_all { Ok(file) } else { Err(ErrorKind::InvalidData.into()) }
}

/// Creates a file with mode 666. The file gets its name last, so no step finds it with another mode.
fn create_communal(directory: &Directory, name: &str) -> io::Result<()> {
    let draft = format!("{name}.{}", name::now());
    let file = directory.open_entry(&draft, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
    if file.set_permissions(Permissions::from_mode(0o666)).is_ok() {
        let handle = directory.handle();
        // Giving the new file its final name fails if another step has just created a file of that
        // name, which serves just as well.
        let _ = linkat(handle, draft.as_str(), handle, name, AtFlags::empty());
    }
    directory.remove(&draft);
    Ok(())
}

/// Returns the path of this user's directory in `base`, and the directory if it exists. The usual
/// name may belong to another user, such as a user who has the same uid in another user namespace.
/// The names `steprun-UID.1`, `steprun-UID.2` and so on are then tried.
fn own_directory(base: &Directory) -> Result<(PathBuf, Option<Rc<Directory>>), Refusal> {
    let usual_name = format!("{USER_PREFIX}{}", geteuid());
    for attempt in 0..MAX_NAMES {
        let name =
            if attempt == 0 { usual_name.clone() } else { format!("{usual_name}.{attempt}") };
        match base.subdirectory(&name) {
            Ok(ours) if ours.is_ours() => return Ok((ours.path.clone(), Some(Rc::new(ours)))),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Ok((base.path.join(name), None));
            }
            _ => {}
        }
    }
    Err(unusable(&base.path.join(usual_name), &io::Error::other("it is not a directory of ours")))
}
