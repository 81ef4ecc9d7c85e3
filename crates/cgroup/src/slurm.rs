//! Removes the cgroups that would be left when Slurm kills a job in which root runs a step.
//!
//! Slurm kills the launcher and the keeper at once, and then cannot remove its own cgroups, because
//! ours are beneath them. So a third process waits outside them. It runs nothing of the user's.

use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{chdir, setsid};
use steprun_sys::fork;

use crate::cgroup::{self, Version};
use crate::files;
use crate::locate::{Hierarchy, Membership};

/// The cgroup v1 hierarchies in which Slurm makes cgroups.
const LEGACY: [&str; 5] = ["freezer", "cpuset", "memory", "devices", "cpuacct"];
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// Dropping it tells the process that there is nothing to do.
pub struct SlurmCleaner(PipeWriter);

impl SlurmCleaner {
    /// `None` unless one of `parents` is Slurm's. A nested step relies on the outer step's.
    pub fn start<'a>(mut parents: impl Iterator<Item = &'a Path>) -> Result<Option<Self>> {
        if !parents.any(|it| slurm_step(it).is_some() && !cgroup::is_in_ours(it)) {
            return Ok(None);
        }
        let (reader, writer) = io::pipe().context("cannot make a pipe")?;
        // SAFETY: steprun's processes have one thread, and `run` uses only the pipe.
        #[expect(unsafe_code)]
        let child =
            unsafe { fork::spawn(vec![reader.as_raw_fd()], || run(reader).is_err().into()) };
        child.context("cannot make a process to clean up after Slurm")?;
        Ok(Some(Self(writer)))
    }
}

impl Drop for SlurmCleaner {
    fn drop(&mut self) {
        let _ = self.0.write(&[0]);
    }
}

/// The `step_batch` or `step_N` that `cgroup` is in. From 26.05 a job's cgroup may be named by its SLUID.
fn slurm_step(cgroup: &Path) -> Option<&Path> {
    let name = |path: &Path, up| {
        let above = path.ancestors().nth(up).and_then(Path::file_name);
        above.unwrap_or_default().to_string_lossy().into_owned()
    };
    cgroup.ancestors().find(|step| {
        name(step, 0).starts_with("step_")
            && (name(step, 1).starts_with("job_") || name(step, 2).ends_with("slurmstepd.scope"))
    })
}

/// Slurm's cgroups in one hierarchy.
struct Tree {
    step: PathBuf,
    /// What Slurm locks while it makes or removes a job's cgroup.
    top: PathBuf,
    version: Version,
}

impl Tree {
    fn find(own: &Membership, hierarchy: Hierarchy) -> Option<Self> {
        let step = slurm_step(&own.directory(hierarchy).ok()?)?.to_owned();
        // `slurmstepd.scope/job_1/step_0` on v2, and `slurm/uid_0/job_1/step_0` in the root on v1.
        let (version, depth) =
            if hierarchy == Hierarchy::V2 { (Version::V2, 2) } else { (Version::V1, 4) };
        Some(Self { top: step.ancestors().nth(depth)?.to_owned(), step, version })
    }

    /// Moves this process to where `slurmstepd` goes when its step has ended.
    fn leave(&self) -> Result<()> {
        match self.version {
            Version::V1 => files::write(&self.top, "tasks", "0"),
            Version::V2 => files::write(&self.top.join("system"), "cgroup.procs", "0"),
        }
    }

    /// The job's cgroup stays if it has another step's.
    fn remove(&self) -> io::Result<()> {
        let top = File::open(&self.top)?;
        top.lock()?;
        let _ = cgroup::remove_tree(&self.step);
        fs::remove_dir(self.step.with_file_name(""))
    }
}

fn run(mut launcher: PipeReader) -> Result<()> {
    setsid()?;
    prctl::set_name(c"stepcleaner")?;
    // It must not keep the job's output open, nor carry the mark by which a hold lasts.
    fork::silence()?;
    chdir("/")?;
    let (_, hard) = getrlimit(Resource::RLIMIT_LOCKS)?;
    setrlimit(Resource::RLIMIT_LOCKS, hard, hard)?;

    let own = Membership::ours();
    let hierarchies = LEGACY.map(Hierarchy::V1).into_iter().chain([Hierarchy::V2]);
    let trees: Vec<Tree> = hierarchies.filter_map(|it| Tree::find(&own, it)).collect();
    trees.iter().try_for_each(Tree::leave)?;
    if launcher.read(&mut [0])? > 0 {
        return Ok(());
    }
    // `slurmstepd` is the last to leave, and has read its counters by then.
    while trees.iter().any(|tree| !cgroup::members(&tree.step, tree.version).is_empty()) {
        sleep(LOOK_INTERVAL);
    }
    // A dead process leaves its cgroup a moment after it leaves the list of members.
    sleep(LOOK_INTERVAL);
    trees.iter().for_each(|tree| drop(tree.remove()));
    Ok(())
}
