//! Whom a manager's call is for, and becoming that user for good.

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

/// By the names that `prlimit` uses.
#[rustfmt::skip]
pub const LIMITS: [(&str, Resource); 16] = [
    ("as", RLIMIT_AS), ("core", RLIMIT_CORE), ("cpu", RLIMIT_CPU), ("data", RLIMIT_DATA),
    ("fsize", RLIMIT_FSIZE), ("locks", RLIMIT_LOCKS), ("memlock", RLIMIT_MEMLOCK),
    ("msgqueue", RLIMIT_MSGQUEUE), ("nice", RLIMIT_NICE), ("nofile", RLIMIT_NOFILE),
    ("nproc", RLIMIT_NPROC), ("rss", RLIMIT_RSS), ("rtprio", RLIMIT_RTPRIO),
    ("rttime", RLIMIT_RTTIME), ("sigpending", RLIMIT_SIGPENDING), ("stack", RLIMIT_STACK),
];

/// The keys of the allocation's `user` that root applies.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    /// `None` looks the supplementary groups up.
    pub groups: Option<Vec<u32>>,
    pub umask: u32,
    /// Soft and hard, by the names of [`LIMITS`].
    pub limits: BTreeMap<String, (u64, u64)>,
}

impl Identity {
    /// The whole privileged sequence. Nothing that the user named is touched before it returns.
    pub(crate) fn assume(&self) -> Result<()> {
        // To `setresuid`, -1 means "leave it as it is".
        let is_ordinary = |id| (1..u32::MAX).contains(&id);
        ensure!(is_ordinary(self.uid) && is_ordinary(self.gid), "the user is root");
        // Nothing of the manager's is left within reach: its terminal or its signal state.
        unistd::setsid().context("cannot leave the manager's session")?;
        (1..=libc::SIGRTMAX()).filter(|&it| it != libc::SIGPIPE).for_each(fork::default_action);
        SigSet::empty().thread_set_mask()?;
        // Managers hide from the OOM killer. A task that did would hang at its limit, or have others killed.
        if fs::read("/proc/self/oom_score_adj")?.starts_with(b"-") {
            fs::write("/proc/self/oom_score_adj", "0").context("cannot reset oom_score_adj")?;
        }
        let gid = Gid::from_raw(self.gid);
        let groups = match &self.groups {
            Some(listed) => listed.iter().copied().map(Gid::from_raw).collect(),
            None => match unistd::User::from_uid(self.uid.into())? {
                Some(account) => unistd::getgrouplist(&CString::new(account.name)?, gid)?,
                None => vec![gid],
            },
        };
        if groups.contains(&Gid::from_raw(0)) {
            let cause = format!("uid {} is in root's group, which no task may have", self.uid);
            obstacle(cause, "list the groups in user.groups")?
        }
        // While we may still raise them. The ledger marks a step's processes with `locks`.
        for (name, resource) in LIMITS.into_iter().filter(|it| it.0 != "locks") {
            let Some(&(soft, hard)) = self.limits.get(name) else { continue };
            setrlimit(resource, soft, hard)
                .with_context(|| format!("cannot set user.limits.{name}"))?;
        }
        umask(Mode::from_bits_truncate(self.umask));
        drop_privilege(self.uid.into(), gid, &groups)
    }
}

pub fn drop_privilege(uid: Uid, gid: Gid, groups: &[Gid]) -> Result<()> {
    unistd::setgroups(groups).context("cannot set the user's groups")?;
    unistd::setresgid(gid, gid, gid).context("cannot take the user's gid")?;
    unistd::setresuid(uid, uid, uid).context("cannot take the user's uid")?;
    fork::drop_capabilities().context("cannot drop capabilities")?;
    // We still have descriptors and files that root gave us, so the user may not trace us.
    prctl::set_dumpable(false)?;
    let regained = unistd::seteuid(Uid::from_raw(0)).is_ok()
        || unistd::setegid(Gid::from_raw(0)).is_ok()
        || unistd::setgroups(groups).is_ok();
    ensure!(!regained && unistd::getuid() == uid, "privilege could be regained after dropping it");
    Ok(())
}
