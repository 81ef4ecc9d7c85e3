//! Turns on the controllers that a step needs in its v2 parent cgroup. The last step to leave the
//! parent turns them off again.
//!
//! Several steps can share a parent, and no one process knows of them all. Turning a controller off
//! would silently lift the limits of every step in the parent. Two rules prevent that:
//!
//! - A step makes its cgroup first, and only then looks at the controllers, under a shared lock on
//!   the parent's `cgroup.subtree_control`.
//! - Controllers are turned off under an exclusive lock on the same file, and only while the parent
//!   has no step's cgroup.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::Pid;

use crate::cgroup::{self, Cgroup};
use crate::{files, lock};

/// The file that lists, and changes, the controllers that a cgroup gives to its children.
const SUBTREE_CONTROL: &str = "cgroup.subtree_control";

/// An empty cgroup named `steprun.enabled.CONTROLLER` records that a step, and not the host's
/// administrator, turned that controller on. The record is a cgroup because a cgroup file system
/// can hold no other file.
const MARKER_PREFIX: &str = "steprun.enabled.";

/// How many times the exclusive lock on `cgroup.subtree_control` is tried, a millisecond apart, in
/// order to turn controllers off. Any user who can read the file can hold a lock on it, so after
/// this many tries the controllers are left on.
const DISABLE_ATTEMPTS: usize = 50;

/// How many times the processes that were moved out of a parent cgroup are listed and moved back.
/// The pauses in between double, and add up to 0.8 seconds.
const RETURN_ATTEMPTS: u32 = 14;

/// A cgroup v2 controller that steps use.
#[derive(Clone, Copy)]
pub struct Controller {
    name: &'static str,
    /// A file that a cgroup has only when its parent has given it this controller.
    file: &'static str,
}

pub const CPUSET: Controller = Controller { name: "cpuset", file: "cpuset.cpus" };
pub const MEMORY: Controller = Controller { name: "memory", file: "memory.max" };

/// The changes that steps make to one parent cgroup. Dropping this value undoes the changes, unless
/// another step is still in the parent.
pub struct EnabledControllers {
    parent: PathBuf,
    /// The child cgroup that the parent's own processes have been moved to, if the parent had to be
    /// emptied in order to give controllers to its children.
    refuge: Option<Cgroup>,
}

impl EnabledControllers {
    pub fn of(parent: &Path) -> Self {
        Self { parent: parent.into(), refuge: None }
    }

    /// Moves `processes`, which must be all the processes in the parent cgroup, into a new child
    /// cgroup. The kernel lets a cgroup give controllers to ordinary children only while it holds
    /// no process itself.
    pub fn empty_parent(&mut self, processes: &[Pid]) -> Result<()> {
        let refuge = self.refuge.insert(Cgroup::create(&self.parent, "")?);
        for process in processes {
            files::write(&refuge.path, "cgroup.procs", &process.to_string())?;
        }
        Ok(())
    }

    /// Has the parent give `controllers` to the cgroup `step`, and `step` give them to its own
    /// children. The step's processes must then go in those children.
    pub fn enable(&self, step: &Cgroup, controllers: &[Controller]) -> Result<()> {
        // Until this function returns, a shared lock on the parent's `cgroup.subtree_control` keeps
        // any step that is ending from turning a controller off.
        let path = self.parent.join(SUBTREE_CONTROL);
        let (_lock, enabled) = read_with_shared_lock(&path)
            .with_context(|| format!("cannot read {}", path.display()))?;

        for Controller { name, file } in controllers {
            // The marker, an empty cgroup which records that steprun turned the controller on, is
            // made before the controller is turned on. So a step that is killed in between still
            // leaves a record.
            let is_off = !enabled.split_whitespace().any(|other| other == *name);
            if is_off {
                self.make_marker(name)?;
            }

            // While another step is turning a controller on, the kernel lists the controller before
            // its files exist. Writing the same change again waits until they do.
            if is_off || !step.path.join(file).exists() {
                files::write(&self.parent, SUBTREE_CONTROL, &format!("+{name}"))?;
            }

            // While the step's cgroup gives the controller to its children, the kernel refuses to
            // turn the controller off in the parent cgroup. systemd would otherwise do so whenever
            // it reloads.
            files::write(&step.path, SUBTREE_CONTROL, &format!("+{name}"))?;
        }
        Ok(())
    }

    fn make_marker(&self, controller: &str) -> Result<()> {
        match files::make(&self.parent, &format!("{MARKER_PREFIX}{controller}")) {
            Ok(_) => Ok(()),
            // Another step is turning the same controller on.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            Err(error) => bail!("cannot make a cgroup in {}: {error}", self.parent.display()),
        }
    }

    /// Turns off the controllers that steps have turned on, if no step is left in the parent
    /// cgroup.
    fn disable_if_last(&self) {
        for _ in 0..DISABLE_ATTEMPTS {
            // Most steps can tell, without locking `cgroup.subtree_control`, that they have no
            // controller to turn off.
            if !self.has_markers_and_no_step(&files::children(&self.parent)) {
                return;
            }

            // List the parent's child cgroups again with `cgroup.subtree_control` locked, since a
            // step may have arrived meanwhile. This time the list must be complete.
            let Ok(control) = files::open_for_writing(&self.parent, SUBTREE_CONTROL) else {
                return;
            };
            if try_lock(&control, libc::F_WRLCK).is_ok()
                && let Some(children) = files::all_children(&self.parent)
            {
                if self.has_markers_and_no_step(&children) {
                    self.disable_marked(&children);
                }
                return;
            }

            // Closing `cgroup.subtree_control` releases this process's lock on it, if the lock was
            // taken.
            drop(control);
            sleep(Duration::from_millis(1));
        }
    }

    /// Whether `children`, the cgroups in one parent cgroup, show that a step turned a controller
    /// on there, and that no step's cgroup is left.
    fn has_markers_and_no_step(&self, children: &[PathBuf]) -> bool {
        let has_marker = children.iter().any(|child| marked_controller(child).is_some());
        // A step of any owner counts, since it would lose its limits if the controller were turned
        // off. The `refuge`, to which the parent cgroup's own processes were moved, is named like a
        // step's cgroup, but has no limits.
        let refuge = self.refuge.as_ref().map(|refuge| &refuge.path);
        let has_step =
            children.iter().any(|child| cgroup::has_step_name(child) && Some(child) != refuge);
        has_marker && !has_step
    }

    /// Removes those of the cgroups `children` which record that steprun turned a controller on,
    /// and turns those controllers off in the parent cgroup.
    fn disable_marked(&self, children: &[PathBuf]) {
        // Other programs' cgroups in the parent cgroup may have come to rely on a controller, which
        // is then left on. It must be turned off anyway if processes have to be moved back into the
        // parent, or if it makes the parent a threaded domain, in which ordinary cgroups cannot be
        // used.
        let has_foreign_child = children.iter().any(|child| marked_controller(child).is_none());
        let must_turn_off = self.refuge.is_some()
            || files::read(&self.parent, "cgroup.type").is_ok_and(|kind| kind == "domain threaded");
        let turns_off = must_turn_off || !has_foreign_child;

        for child in children {
            let Some(controller) = marked_controller(child) else { continue };
            if fs::remove_dir(child).is_ok() && turns_off {
                let _ = files::write(&self.parent, SUBTREE_CONTROL, &format!("-{controller}"));
            }
        }
    }
}

impl Drop for EnabledControllers {
    fn drop(&mut self) {
        // The parent cgroup can take processes again only after it has stopped giving controllers
        // to its children.
        self.disable_if_last();

        // `refuge` is the cgroup to which the parent cgroup's own processes were moved. Dropping it
        // would kill the processes in it and beneath it, which are not the step's. So if it cannot
        // be emptied it is left, for a later step to remove.
        if let Some(refuge) = self.refuge.take()
            && !move_back(&refuge, &self.parent)
        {
            std::mem::forget(refuge);
        }
    }
}

/// Moves the processes in the cgroup `refuge`, which are steprun and its forks, back to `parent`.
/// Returns whether `refuge` and all the cgroups beneath it are then empty.
fn move_back(refuge: &Cgroup, parent: &Path) -> bool {
    // A process may fork before it is moved, and the kernel does not move a process that is exiting.
    for attempt in 0..RETURN_ATTEMPTS {
        let processes = files::read(&refuge.path, "cgroup.procs").unwrap_or_default();
        let mut any_is_stranded = false;
        for process in processes.lines() {
            if let Err(error) = files::write(parent, "cgroup.procs", process)
                && !is_no_such_process(&error)
            {
                any_is_stranded = true;
            }
        }
        if any_is_stranded {
            return false;
        }
        if refuge.is_empty() {
            return true;
        }
        sleep(Duration::from_micros(50 << attempt));
    }
    false
}

fn is_no_such_process(error: &anyhow::Error) -> bool {
    error.downcast_ref().and_then(io::Error::raw_os_error) == Some(libc::ESRCH)
}

/// If `cgroup` is a marker, an empty cgroup which records that steprun turned a controller on,
/// returns that controller's name. A marker counts only if root made it, or the user who could turn
/// the controller off anyway.
fn marked_controller(cgroup: &Path) -> Option<&str> {
    let controller = cgroup.file_name()?.to_str()?.strip_prefix(MARKER_PREFIX)?;
    let is_genuine = files::has_trusted_owner(cgroup)
        || files::owner(cgroup) == files::owner(&cgroup.with_file_name(SUBTREE_CONTROL));
    if is_genuine { Some(controller) } else { None }
}

/// Opens `path` and takes a shared lock on it, which lasts until the file is closed. Returns the
/// open file and its text.
fn read_with_shared_lock(path: &Path) -> io::Result<(File, String)> {
    let mut file = File::open(path)?;
    // The user who owns a delegated cgroup could keep its `cgroup.subtree_control` locked for ever,
    // so the wait for the lock has a timeout.
    lock::with_timeout(|| try_lock(&file, libc::F_RDLCK))?;
    let mut text = String::new();
    file.read_to_string(&mut text)?;
    Ok((file, text))
}

/// Takes an open file description lock on the whole of `file`, or fails with `WouldBlock`.
///
/// With `flock`, any user who can read the file could take the exclusive lock and keep steps from
/// starting. With this kind of lock, that takes the right to write the file.
fn try_lock(file: &File, kind: i32) -> io::Result<()> {
    let lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl(file, FcntlArg::F_OFD_SETLK(&lock))?;
    Ok(())
}
