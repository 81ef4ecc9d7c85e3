//! Changes to the cgroup v2 parent that steps need, and that the last step to leave undoes.
//!
//! Turning a controller off would silently lift the limits of every step beside ours. So a step
//! makes its cgroup first and only then looks at the controllers, under a lock, and they are
//! turned off, under the same lock, only while there is no step's cgroup.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::Pid;

use crate::cgroup::{self, Cgroup};
use crate::{files, lock};

const CONTROL: &str = "cgroup.subtree_control";

/// An empty cgroup of this name and a controller's says that a step turned that controller on.
const MARKER: &str = "steprun.enabled.";

#[derive(Clone, Copy)]
pub struct Controller {
    name: &'static str,
    /// One of those that it gives to a cgroup.
    file: &'static str,
}

pub const CPUSET: Controller = Controller { name: "cpuset", file: "cpuset.cpus" };
pub const MEMORY: Controller = Controller { name: "memory", file: "memory.max" };

pub struct EnabledControllers {
    parent: PathBuf,
    /// Where the launcher stands so that the parent holds no process.
    aside: Option<Cgroup>,
}

impl EnabledControllers {
    pub fn on(parent: &Path) -> Self {
        Self { parent: parent.into(), aside: None }
    }

    /// Moves `processes`, which are all that the parent has, into a cgroup beneath it.
    pub fn step_aside(&mut self, processes: &[Pid]) -> Result<()> {
        let aside = &self.aside.insert(Cgroup::create(&self.parent, "")?).path;
        processes.iter().try_for_each(|it| files::write(aside, "cgroup.procs", &it.to_string()))
    }

    /// Has the parent hand down `controllers`, and `step` in turn. Processes go in its children.
    pub fn enable(&self, step: &Cgroup, controllers: &[Controller]) -> Result<()> {
        let path = self.parent.join(CONTROL);
        let mut enabled = String::new();
        let _locked = File::open(&path)
            .and_then(|mut control| {
                // The user who owns a delegated cgroup can hold the write lock for ever.
                let shared = whole_file(libc::F_RDLCK);
                lock::with_timeout(|| {
                    Ok(fcntl(&control, FcntlArg::F_OFD_SETLK(&shared)).map(drop)?)
                })?;
                control.read_to_string(&mut enabled)?;
                Ok(control)
            })
            .with_context(|| format!("cannot read {}", path.display()))?;
        for Controller { name, file } in controllers {
            let is_off = !enabled.split_whitespace().any(|on| on == *name);
            if is_off && let Err(error) = files::make(&self.parent, &format!("{MARKER}{name}")) {
                let is_marked = error.kind() == ErrorKind::AlreadyExists;
                ensure!(is_marked, "cannot make a cgroup in {}: {error}", self.parent.display());
            }
            // The kernel lists a controller before it has made the files. A second write waits.
            if is_off || !step.path.join(file).exists() {
                files::write(&self.parent, CONTROL, &format!("+{name}"))?;
            }
            // The kernel then refuses to turn it off above, as systemd would at a reload.
            files::write(&step.path, CONTROL, &format!("+{name}"))?;
        }
        Ok(())
    }

    /// The parent's `children`, if any is a marker and none is a step's.
    fn if_last_out(&self, mut children: Vec<PathBuf>) -> Option<Vec<PathBuf>> {
        children.retain(|child| self.aside.as_ref().is_none_or(|aside| aside.path != *child));
        let is_owed = children.iter().any(|child| marked_controller(child).is_some());
        // A step of any owner counts, since it would lose its limits with the controller.
        let has_step = children.iter().any(|child| cgroup::has_step_name(child));
        (is_owed && !has_step).then_some(children)
    }

    fn disable(&self) {
        // Without waiting on the lock: any user who can read the file can hold it.
        for _ in 0..50 {
            if self.if_last_out(files::children(&self.parent)).is_none() {
                return;
            }
            let Ok(control) = files::open_for_writing(&self.parent, CONTROL) else { return };
            if fcntl(&control, FcntlArg::F_OFD_SETLK(&whole_file(libc::F_WRLCK))).is_ok()
                && let Some(children) = files::all_children(&self.parent)
            {
                return self.disable_marked(&self.if_last_out(children).unwrap_or_default());
            }
            drop(control);
            sleep(Duration::from_millis(1));
        }
    }

    fn disable_marked(&self, children: &[PathBuf]) {
        // Others' cgroups may have come to rely on a controller. Leaving it on costs them nothing,
        // unless it keeps the parent from holding processes or ordinary cgroups.
        let is_relied_on = self.aside.is_none()
            && children.iter().any(|child| marked_controller(child).is_none())
            && !files::read(&self.parent, "cgroup.type")
                .is_ok_and(|kind| kind == "domain threaded");
        for marker in children {
            if let Some(controller) = marked_controller(marker)
                && fs::remove_dir(marker).is_ok()
                && !is_relied_on
            {
                let _ = files::write(&self.parent, CONTROL, &format!("-{controller}"));
            }
        }
    }
}

impl Drop for EnabledControllers {
    fn drop(&mut self) {
        self.disable();
        let Some(aside) = self.aside.take() else { return };
        // These are the launcher and its forks.
        let standing = files::read(&aside.path, "cgroup.procs").unwrap_or_default();
        let stranded = standing.lines().filter(|process| {
            files::write(&self.parent, "cgroup.procs", process)
                .is_err_and(|error| !is_no_such_process(&error))
        });
        if stranded.count() > 0 {
            // Dropping it would kill them.
            std::mem::forget(aside);
        }
    }
}

fn is_no_such_process(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().and_then(|e| e.raw_os_error()) == Some(libc::ESRCH)
}

/// The controller that `cgroup` is the marker of. A marker counts only if root made it, or the user
/// who could turn the controller off anyway.
fn marked_controller(cgroup: &Path) -> Option<&str> {
    let controller = cgroup.file_name()?.to_str()?.strip_prefix(MARKER)?;
    let is_genuine = files::has_trusted_owner(cgroup)
        || files::owner(cgroup) == files::owner(&cgroup.with_file_name(CONTROL));
    is_genuine.then_some(controller)
}

fn whole_file(kind: i32) -> libc::flock {
    libc::flock { l_type: kind as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 }
}
