//! Tests of `steprun-helper`, with users' steps that try to break out of their cgroups, and with
//! clients that send requests which steprun never would.

mod beside;
mod client;
mod failures;
mod flags;
mod other_users;
mod requests;
mod steps;
mod systemd;

use std::process::Command;

use support::cgroups::{Job, as_nobody, confined_site};
use support::{Run, Site};

/// Returns a test fixture with two stand-in GPUs, a state directory that all users share, and a
/// copy of the programs that any user can run.
fn site() -> Site {
    let site = confined_site(2).with_helper_socket();
    site.install_programs();
    site.shell("install -d -m 1777 state").run().succeeds();
    site
}

/// Returns a command that runs `line` as an ordinary user, from a script in the cgroups of `job`.
fn as_user(job: &Job, site: &Site, line: &str) -> Command {
    job.batch(site, &format!("{} bin/{line}", as_nobody()))
}

/// A shell script that tries to move itself to each cgroup above its own. It prints `stayed` if every
/// attempt has failed.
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
