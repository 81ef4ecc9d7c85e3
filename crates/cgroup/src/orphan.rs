//! Finds the cgroups of steps that were left behind because the privileged process that made them
//! was killed before it could remove them.

use crate::cgroup::Cgroup;
use crate::controllers::EnabledControllers;
use crate::{Hierarchy, Membership, beside, files};

/// The `/proc/PID/cgroup` of a process that is at the root of each hierarchy that steprun uses.
const AT_EVERY_ROOT: &[u8] = b"1:cpuset:/\n2:memory:/\n3:devices:/\n0::/";

/// A step's cgroup whose maker was killed. Dropping this value kills the processes in the cgroup,
/// and removes the cgroup.
pub struct Orphan {
    cgroup: Cgroup,
    /// On v2, turns off the controllers that steps turned on in the parent cgroup. Fields are
    /// dropped in order, so that happens after the step's cgroup has been removed.
    _controllers: Option<EnabledControllers>,
}

impl Orphan {
    /// Searches all the host's cgroups, and takes over each step's cgroup that nobody has locked.
    pub fn adopt_all() -> Vec<Self> {
        let roots = Membership { lines: AT_EVERY_ROOT.into(), ..Membership::ours() };
        let mut orphans = Vec::new();
        for hierarchy in Hierarchy::ALL {
            let Ok(root) = roots.directory(hierarchy) else { continue };
            let mut to_visit = vec![root];
            while let Some(path) = to_visit.pop() {
                to_visit.extend(files::children(&path));
                let Some(cgroup) = Cgroup::adopt(path) else { continue };
                let controllers = match hierarchy {
                    Hierarchy::V1(_) => None,
                    Hierarchy::V2 => cgroup.path.parent().map(EnabledControllers::of),
                };
                orphans.push(Self { cgroup, _controllers: controllers });
            }
        }
        orphans
    }

    /// Whether the step still has processes, and is entitled to go on running. A step whose cgroup
    /// is a sibling of its launching process's cgroup may run only until that process's cgroup is
    /// empty.
    pub fn is_in_use(&self) -> bool {
        !self.cgroup.is_empty() && !beside::is_abandoned(&self.cgroup.path)
    }
}
