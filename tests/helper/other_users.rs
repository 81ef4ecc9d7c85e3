//! Tests that one user cannot mislead `steprun-helper`, which runs as root, or starve other users,
//! through the names of cgroups, by holding locks, or by opening many connections.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::chown;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sched::{CloneFlags, unshare};
use serde_json::json;
use steprun_cgroup::{Membership, SlurmStep};
use support::cgroups::{Job, as_nobody};
use support::{NOBODY, Run, eventually, isolated};

use crate::requests::{Client, as_uid, enter, in_a_child, in_job};
use crate::{as_user, site};

#[test]
#[ignore = "needs root"]
fn root_does_not_remove_a_users_cgroup_that_is_named_like_a_step() {
    let site = site();
    let job = Job::new();
    for cgroup in job.directories() {
        chown(cgroup, Some(NOBODY), None).unwrap();
        let make = format!("{} mkdir {cgroup:?}/steprun-1-1", as_nobody());
        site.shell(&make).run().succeeds();
        chown(cgroup, Some(0), None).unwrap();
    }
    let users = job.children();
    let _helper = site.start_helper();
    as_user(&job, &site, "steprun -c1 --gres=gpu:1 sh opens gpu0 gpu1")
        .run()
        .prints(&["open EPERM"]);
    // On cgroup v2, steprun notes that it turned the cpuset controller on by making a cgroup
    // `steprun.enabled.cpuset`, which may remain here. steprun never turns a controller off while a
    // cgroup that is named like a step's, even one that a user made, may rely on that controller.
    eventually("only the user's cgroups are left", || {
        let mut left = job.children();
        left.retain(|cgroup| !cgroup.to_string_lossy().contains("/steprun.enabled."));
        left == users
    });
}

#[test]
#[ignore = "needs the guest"]
fn a_users_cgroup_that_is_named_like_slurms_is_not_taken_for_slurms() {
    isolated(|| {
        let job = Job::new();
        let slurm_job = job.v2().join("job_1");
        fs::create_dir_all(slurm_job.join("step_0")).unwrap();
        for (owner, is_slurms) in [(0, true), (NOBODY, false)] {
            chown(&slurm_job, Some(owner), None).unwrap();
            in_a_child(|| {
                fs::write(slurm_job.join("step_0/cgroup.procs"), "0").unwrap();
                assert_eq!(SlurmStep::around(&Membership::ours()).is_some(), is_slurms);
            });
        }
    });
}

#[test]
#[ignore = "needs the guest"]
fn root_gives_up_on_a_lock_that_a_user_keeps() {
    isolated(|| {
        let site = site();
        let job = Job::new();
        job.delegate();
        let _helper = site.start_helper();
        in_job(&job, || {
            let path = job.v2().join("cgroup.subtree_control");
            let control = File::options().write(true).open(path).unwrap();
            let l_type = libc::F_WRLCK as i16;
            let lock = libc::flock { l_type, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
            fcntl(&control, FcntlArg::F_OFD_SETLK(&lock)).unwrap();
            Client::probed(&site, false)
                .is_refused(json!({"create": {"cpus": [0]}}), "has kept it locked");
        });
        eventually("the cgroups go", || job.children().is_empty());
    });
}

#[test]
#[ignore = "needs root and many processes"]
fn a_user_in_a_user_namespace_uses_up_only_that_users_limit() {
    isolated(|| {
        let site = site();
        let job = Job::new();
        let _helper = site.start_helper();
        let (mut wait_until_full, mut say_full) = std::io::pipe().unwrap();
        let (mut wait_until_checked, mut say_checked) = std::io::pipe().unwrap();
        // SAFETY: the only other thread is the test harness's, which holds no lock while it waits.
        #[expect(unsafe_code)]
        if unsafe { steprun_sys::fork::fork() }.unwrap().is_none() {
            drop(say_checked);
            as_uid(1001, || {
                unshare(CloneFlags::CLONE_NEWUSER).unwrap();
                let _kept: Vec<Client> = (0..512).map(|_| Client::connect(&site)).collect();
                assert!(Client::connect(&site).answer().contains("a user may have 512"));
                say_full.write_all(b"\n").unwrap();
                let _ = wait_until_checked.read_exact(&mut [0]);
            });
            steprun_sys::fork::exit_now(0);
        }
        drop(say_full);
        wait_until_full.read_exact(&mut [0]).unwrap();
        in_a_child(|| {
            enter(&job);
            as_uid(1002, || {
                unshare(CloneFlags::CLONE_NEWUSER).unwrap();
                Client::probed(&site, false);
            });
        });
        // Connections from inside a user namespace count against the user who made it. So that user
        // has now reached `steprun-helper`'s limit of 512 connections, even outside the namespace.
        as_uid(1001, || assert!(Client::connect(&site).answer().contains("may have 512")));
        say_checked.write_all(b"\n").unwrap();
    });
}
