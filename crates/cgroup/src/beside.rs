//! A step's v2 cgroup as a sibling of its caller's, where it could have no memory limit beneath.
//!
//! Limits above the two hold for both. The caller's cpuset and device filters are copied. Any other
//! limit of its own would be doubled by a copy, and so rules this out. A manager may look only in the
//! caller's cgroup for what to kill, so the step is killed when that has become empty.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use steprun_sys::bpf;

use crate::cgroup::{self, Cgroup};
use crate::controllers::EnabledControllers;
use crate::v2::Parent;
use crate::{Hierarchy, Membership, Obstacle, files, obstacle, slurm};

const LABEL: &str = ".beside-";

/// `None` unless the parent is a user's slice, a Slurm step or a step of ours, and so is counted.
pub fn parent(own: &Membership) -> Option<Result<Parent, Obstacle>> {
    let origin = own.directory(Hierarchy::V2).ok().filter(|it| it.join("memory.max").exists())?;
    let parent = origin.parent()?;
    let is_in_step = cgroup::is_in_ours(parent) || slurm::trusted_step_of(parent).is_some();
    if !(is_in_step || parent.ancestors().any(is_user_slice)) {
        return None;
    }
    let mut names = fs::read_dir(&origin).ok()?.flatten().map(|entry| files::name(&entry.path()));
    let has_programs = bpf::has_other_programs(files::open(&origin).ok()?.as_fd());
    let limit = names.find(|name| is_a_limit(&origin, name));
    if let Some(limit) = limit.or(has_programs.then(|| "BPF program".into())) {
        let path = origin.display();
        let cause =
            format!("{path} holds processes, and a cgroup beside it would escape its {limit}");
        return Some(obstacle(cause, "start steprun alone in a cgroup"));
    }
    let mut parent = Parent::at(parent.into(), Some(origin.clone()), &[]);
    parent.beside = Some(label(&origin).ok()?);
    Some(parent.offering("memory"))
}

/// Whether `cgroup` is the slice in which systemd keeps all of one user's processes.
fn is_user_slice(cgroup: &Path) -> bool {
    let name = files::name(cgroup);
    name.starts_with("user-") && name.ends_with(".slice") && files::has_trusted_owner(cgroup)
}

/// Whether the control file `name` restricts `cgroup` in a way that a new one is not.
fn is_a_limit(cgroup: &Path, name: &str) -> bool {
    let defaults: &[&str] = match name.rsplit('.').next() {
        // Some write no limit as a number near 2^63.
        Some("max" | "high") if name != "cpu.max" => {
            let is_small = |word: &str| word.parse::<f64>().is_ok_and(|it| it < 4e18);
            return files::read(cgroup, name)
                .map_or(true, |it| it.split([' ', '=', '\n']).any(is_small));
        }
        Some("max") => &["max 100000"],
        Some("weight") => &["100", "default 100"],
        Some("idle") => &["0"],
        Some("partition") => &["member"],
        _ => return false,
    };
    !files::read(cgroup, name).is_ok_and(|text| defaults.contains(&text.as_str()))
}

/// Ends the step's name, so that whoever adopts it knows the caller's cgroup.
fn label(origin: &Path) -> Result<String> {
    Ok(format!("{LABEL}{}", fs::metadata(origin)?.ino()))
}

/// Whether `step` was made beside a cgroup that is now empty or gone.
pub fn is_abandoned(step: &Path) -> bool {
    let name = files::name(step);
    let Some(at) = name.find(LABEL) else { return false };
    let is_origin = |it: &&PathBuf| label(it).is_ok_and(|label| label == name[at..]);
    files::all_children(&step.with_file_name("")).is_some_and(|siblings| {
        let origin = siblings.iter().find(is_origin);
        origin.is_none_or(|it| files::field(it, "cgroup.events", "populated") == Some(0))
    })
}

/// A step's cgroup whose maker was killed. Dropping it kills what is in it, and removes it.
pub struct Orphan(
    Cgroup,
    #[expect(dead_code, reason = "it is dropped")] Option<EnabledControllers>,
);

impl Orphan {
    pub fn adopt_all() -> Vec<Self> {
        let everywhere = b"1:cpuset:/\n2:memory:/\n3:devices:/\n0::/".into();
        let (roots, mut orphans) =
            (Membership { lines: everywhere, ..Membership::ours() }, Vec::new());
        for hierarchy in Hierarchy::ALL {
            let mut open = Vec::from_iter(roots.directory(hierarchy));
            while let Some(path) = open.pop() {
                open.extend(files::children(&path));
                let parent = (hierarchy == Hierarchy::V2).then(|| path.with_file_name(""));
                let enabled = || parent.as_deref().map(EnabledControllers::on);
                orphans.extend(Cgroup::adopt(path).map(|it| Self(it, enabled())));
            }
        }
        orphans
    }

    pub fn is_in_use(&self) -> bool {
        !self.0.is_empty() && !is_abandoned(&self.0.path)
    }
}
