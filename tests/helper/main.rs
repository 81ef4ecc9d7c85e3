//! `steprun-helper`: users' steps that try to break out, and clients that are not steprun.

extern crate support;

mod beside;
mod client;
mod failures;
mod flags;
mod guest_systemd;
mod other_users;
mod requests;
mod steps;

use std::process::Command;

use job::{Job, as_nobody, confined_site};
use support::{Run, Site, cgroups as job, running};

/// Two GPUs, a ledger that all share, and the programs where any user can run them.
fn site() -> Site {
    let site = confined_site(2).with_helper_socket();
    site.install_programs();
    site.shell("install -d -m 1777 state").run().succeeds();
    site
}

/// An ordinary user's `line`, in a job's script.
fn as_user(job: &Job, site: &Site, line: &str) -> Command {
    job.batch(site, &format!("{} bin/{line}", as_nobody()))
}

/// Tries to join each cgroup above the task's own, and prints `stayed` if none lets it.
const LEAVE: &str = r#"before=$(cat /proc/self/cgroup)
    for path in $(cut -d: -f3 /proc/self/cgroup | sort -u); do
        while [ -n "$path" ]; do
            path=${path%/*}
            for file in /sys/fs/cgroup$path/cgroup.procs /sys/fs/cgroup/*$path/cgroup.procs; do
                { echo $$ >"$file"; } 2>/dev/null
            done
        done
    done
    [ "$(cat /proc/self/cgroup)" = "$before" ] && echo stayed"#;
