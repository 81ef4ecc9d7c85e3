//! Becoming the user, for good, when a manager has called us as root.

use std::ffi::CString;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Gid, Uid};
use steprun_sys::{descriptor, privilege, process};

use crate::user::User;

const LIMITS: [(&str, Resource); 16] = [
    ("as", Resource::RLIMIT_AS),
    ("core", Resource::RLIMIT_CORE),
    ("cpu", Resource::RLIMIT_CPU),
    ("data", Resource::RLIMIT_DATA),
    ("fsize", Resource::RLIMIT_FSIZE),
    ("locks", Resource::RLIMIT_LOCKS),
    ("memlock", Resource::RLIMIT_MEMLOCK),
    ("msgqueue", Resource::RLIMIT_MSGQUEUE),
    ("nice", Resource::RLIMIT_NICE),
    ("nofile", Resource::RLIMIT_NOFILE),
    ("nproc", Resource::RLIMIT_NPROC),
    ("rss", Resource::RLIMIT_RSS),
    ("rtprio", Resource::RLIMIT_RTPRIO),
    ("rttime", Resource::RLIMIT_RTTIME),
    ("sigpending", Resource::RLIMIT_SIGPENDING),
    ("stack", Resource::RLIMIT_STACK),
];

/// The whole privileged sequence. Nothing that the user named is touched before it returns.
pub fn become_user(user: &User) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let groups = groups_of(user)?;

    // Nothing of the manager's is left within reach: its terminal, directory or descriptors.
    unistd::setsid().context("cannot leave the manager's session")?;
    unistd::chdir("/")?;
    // SAFETY: no value owns those, since all that we open or claim closes on exec.
    #[expect(unsafe_code)]
    unsafe { steprun_sys::fork::close_where(descriptor::is_passed_on) }?;
    give_up_shelter_from_oom().context("cannot reset oom_score_adj")?;
    let inherited = (1..=libc::SIGRTMAX()).filter(|&signal| signal != libc::SIGPIPE);
    inherited.filter(|&signal| process::is_ignored(signal)).for_each(process::default_action);

    // While we may still raise them.
    for (name, &(soft, hard)) in &user.limits {
        let known = LIMITS.iter().find(|(known, _)| known == name);
        let (_, resource) =
            known.with_context(|| format!("user.limits: there is no limit {name}"))?;
        // Linux does not enforce this one, and the ledger marks a step's processes with it.
        if *resource != Resource::RLIMIT_LOCKS {
            setrlimit(*resource, soft, hard)
                .with_context(|| format!("cannot set user.limits.{name}"))?;
        }
    }
    umask(Mode::from_bits_truncate(user.umask.unwrap_or(0o022)));

    unistd::setgroups(&groups).context("cannot set the user's groups")?;
    unistd::setresgid(gid, gid, gid).context("cannot take the user's gid")?;
    unistd::setresuid(uid, uid, uid).context("cannot take the user's uid")?;
    privilege::drop_capabilities().context("cannot drop capabilities")?;
    // We still have descriptors that root opened, so the user may not trace us.
    prctl::set_dumpable(false)?;

    let regained = unistd::seteuid(Uid::from_raw(0)).is_ok()
        || unistd::setegid(Gid::from_raw(0)).is_ok()
        || unistd::setgroups(&groups).is_ok();
    ensure!(!regained && unistd::getuid() == uid, "privilege could be regained after dropping it");
    Ok(())
}

/// Managers hide from the OOM killer. A task that did would hang at its limit, or cost others their lives.
fn give_up_shelter_from_oom() -> io::Result<()> {
    const SETTING: &str = "/proc/self/oom_score_adj";
    if fs::read(SETTING)?.starts_with(b"-") { fs::write(SETTING, "0") } else { Ok(()) }
}

fn groups_of(user: &User) -> Result<Vec<Gid>> {
    let gid = Gid::from_raw(user.gid);
    let groups = match &user.groups {
        Some(listed) => listed.iter().copied().map(Gid::from_raw).collect(),
        None => match unistd::User::from_uid(user.uid.into())? {
            Some(account) => unistd::getgrouplist(&CString::new(account.name)?, gid)?,
            None => vec![gid],
        },
    };
    if groups.iter().chain([&gid]).any(|group| group.as_raw() == 0) {
        bail!(
            "uid {} is in root's group, which no task may have\nlist the groups in user.groups",
            user.uid
        );
    }
    Ok(groups)
}
