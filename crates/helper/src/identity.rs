//! The user for whom a resource manager has started a step, and how root becomes that user.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs;

use anyhow::{Context, Result, ensure};
use nix::sys::prctl;
use nix::sys::resource::Resource::{self, *};
use nix::sys::resource::setrlimit;
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Gid, Uid};
use serde::{Deserialize, Serialize};
use steprun_cgroup::obstacle;
use steprun_sys::fork;

/// The resource limits that an allocation can set, by the names that `prlimit` uses for them.
#[rustfmt::skip]
pub const LIMITS: [(&str, Resource); 16] = [
    ("as", RLIMIT_AS), ("core", RLIMIT_CORE), ("cpu", RLIMIT_CPU), ("data", RLIMIT_DATA),
    ("fsize", RLIMIT_FSIZE), ("locks", RLIMIT_LOCKS), ("memlock", RLIMIT_MEMLOCK),
    ("msgqueue", RLIMIT_MSGQUEUE), ("nice", RLIMIT_NICE), ("nofile", RLIMIT_NOFILE),
    ("nproc", RLIMIT_NPROC), ("rss", RLIMIT_RSS), ("rtprio", RLIMIT_RTPRIO),
    ("rttime", RLIMIT_RTTIME), ("sigpending", RLIMIT_SIGPENDING), ("stack", RLIMIT_STACK),
];

/// The parts of the allocation's `user` object that are applied, as root, to the process that will
/// launch the step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    /// The supplementary groups. `None` means that they are looked up in the user database.
    pub groups: Option<Vec<u32>>,
    pub umask: u32,
    /// The soft and the hard value of each resource limit, by its name in [`LIMITS`].
    pub limits: BTreeMap<String, (u64, u64)>,
}

impl Identity {
    /// Turns this process, which a resource manager has run as root, into the step's user, for
    /// good. Nothing that the user has named may be opened before this returns.
    pub(crate) fn assume(&self) -> Result<()> {
        // No task may run as root. To `setresuid`, -1 means "leave the id as it is", which is root.
        ensure!(is_ordinary_id(self.uid) && is_ordinary_id(self.gid), "the user is root");

        // Leave the resource manager's POSIX session. The user could otherwise open the manager's
        // controlling terminal, and type into it.
        unistd::setsid().context("cannot leave the manager's session")?;

        // Ignored and blocked signals are inherited across exec, and tasks must not get the
        // manager's. SIGPIPE stays ignored in steprun itself, as in any Rust program.
        for signal in 1..=libc::SIGRTMAX() {
            if signal != libc::SIGPIPE {
                fork::default_action(signal);
            }
        }
        SigSet::empty().thread_set_mask()?;

        // Resource managers hide from the OOM killer with a negative `oom_score_adj`. A task that
        // inherited it would hang at its memory limit, or have other processes killed in its place.
        if fs::read("/proc/self/oom_score_adj")?.starts_with(b"-") {
            fs::write("/proc/self/oom_score_adj", "0").context("cannot reset oom_score_adj")?;
        }

        // Many files are writable by root's group, so no task may be in it.
        let groups = self.supplementary_groups()?;
        if groups.contains(&Gid::from_raw(0)) {
            let cause = format!("uid {} is in root's group, which no task may have", self.uid);
            obstacle(cause, "list the groups in user.groups")?
        }

        // Only root can raise a hard limit, so the limits are set before the uid. The limit `locks`
        // is left alone: Linux does not enforce it, and steprun uses it to mark a step's processes.
        for (name, resource) in LIMITS {
            if name != "locks"
                && let Some(&(soft, hard)) = self.limits.get(name)
            {
                setrlimit(resource, soft, hard)
                    .with_context(|| format!("cannot set user.limits.{name}"))?;
            }
        }
        umask(Mode::from_bits_truncate(self.umask));

        drop_privilege(self.uid.into(), self.gid.into(), &groups)
    }

    /// Returns the groups that the manager has listed, or else those of the system's user database.
    fn supplementary_groups(&self) -> Result<Vec<Gid>> {
        if let Some(listed) = &self.groups {
            return Ok(listed.iter().copied().map(Gid::from_raw).collect());
        }
        let gid = Gid::from_raw(self.gid);
        match unistd::User::from_uid(self.uid.into())? {
            Some(account) => Ok(unistd::getgrouplist(&CString::new(account.name)?, gid)?),
            // On a cluster the user may be missing from the node's user database, and then gets
            // only the primary group.
            None => Ok(vec![gid]),
        }
    }
}

/// Whether a uid or gid is neither 0 nor -1.
fn is_ordinary_id(id: u32) -> bool {
    id != 0 && id != u32::MAX
}

/// Gives this process the given ids and no capabilities, with no way back to root.
pub fn drop_privilege(uid: Uid, gid: Gid, groups: &[Gid]) -> Result<()> {
    // Changing groups takes root's privilege, so the uid goes last. The real, effective and saved
    // ids are all set, since a process may switch back to any of the three.
    unistd::setgroups(groups).context("cannot set the user's groups")?;
    unistd::setresgid(gid, gid, gid).context("cannot take the user's gid")?;
    unistd::setresuid(uid, uid, uid).context("cannot take the user's uid")?;

    // A change of uid normally clears the capabilities, but not the inheritable ones, and none at
    // all if the manager has set `SECBIT_NO_SETUID_FIXUP`.
    fork::drop_capabilities().context("cannot drop capabilities")?;

    // This process still has descriptors and file contents that root gave it, so the user must not
    // be able to trace it or read its memory.
    prctl::set_dumpable(false)?;

    // Prove that the change of user and groups is final, by trying to undo each part of it.
    let regained = unistd::seteuid(Uid::from_raw(0)).is_ok()
        || unistd::setegid(Gid::from_raw(0)).is_ok()
        || unistd::setgroups(groups).is_ok();
    ensure!(!regained && unistd::getuid() == uid, "privilege could be regained after dropping it");
    Ok(())
}
