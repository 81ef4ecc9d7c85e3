//! Tests of `examples/pbs_hook.py`, which is run under a stand-in for PBS's node daemon.

use std::fs;
use std::path::Path;
use std::process::Command;

use support::{Run, Site, programs, project};

/// PBS's `exec_vnode` for a job with more CPUs than any machine has, so that `steprun-starter`
/// reserves no CPUs for the job.
const WHOLE_NODE: &str = "(n1:ncpus=99999)";

/// Starts a PBS job on the host `n1`, with steprun's PBS hook set to call the program `starter`.
fn launch(site: &Site, starter: &Path, exec_vnode: &str, job: &[&str]) -> Command {
    let hook = fs::read_to_string(project("examples/pbs_hook.py")).unwrap();
    site.write("hook.py", hook.replace("/usr/bin/steprun-starter", starter.to_str().unwrap()));
    let mut mom = site.command("python3");
    mom.arg(project("tests/hooks/pbs_mom.py")).args(["hook.py", "n1", exec_vnode]).args(job);
    mom
}

#[test]
fn a_script_job_runs_in_the_users_login_shell() {
    let site = Site::new();
    site.write(".profile", "echo profile");
    site.write("script", "echo \"$0\"; exit 7");
    let starter = programs().join("steprun-starter");
    let mut job = launch(&site, &starter, WHOLE_NODE, &["script", "/bin/sh"]);
    job.env("HOME", site.path("")).stdin(fs::File::open(site.path("script")).unwrap());
    let outcome = job.run().exits(7);
    assert!(outcome.stdout.ends_with("profile\n-sh\n"), "{outcome:?}");
}

#[test]
fn an_executable_job_keeps_its_words_and_is_no_login_shell() {
    let site = Site::new();
    let starter = programs().join("steprun-starter");
    let words = ["executable", "/bin/sh", "-c", "echo \"$0\""];
    launch(&site, &starter, WHOLE_NODE, &words).run().prints(&["/bin/sh"]);
    let words = ["executable", "/usr/bin/printf", "[%s]", "a > b", "-l"];
    launch(&site, &starter, WHOLE_NODE, &words).run().prints(&["[a > b][-l]"]);
}

#[test]
fn a_job_whose_arguments_pbs_would_alter_is_refused() {
    let site = Site::new();
    for argument in [" a", "a ", "a\nb"] {
        let words = ["executable", "/bin/echo", argument, "last"];
        let mut job = launch(&site, "/usr/bin/env".as_ref(), WHOLE_NODE, &words);
        job.run().is_refused(&["PBS would alter an argument", "in a script"]);
    }
}

#[test]
fn the_starter_is_told_the_counts_of_this_hosts_chunks_alone() {
    let site = Site::new();
    let report = "echo $STEPRUN_STARTER_CPUS $STEPRUN_STARTER_GPUS";
    for (exec_vnode, counts) in [
        ("(n1:ncpus=2)", "2 0"),
        ("(n10:ncpus=8:ngpus=4)+(n1:ncpus=2:ngpus=1)", "2 1"),
        ("(n1[0]:ncpus=2:ngpus=1+n1[1]:ncpus=1)+(n1.example:ncpus=4:ngpus=2)", "7 3"),
    ] {
        let words = ["executable", "/bin/sh", "-c", report];
        let mut job = launch(&site, "/usr/bin/env".as_ref(), exec_vnode, &words);
        job.env("STEPRUN_STARTER_GPUS", "9").run().prints(&[counts]);
    }
}

#[test]
fn a_job_whose_vnodes_are_not_named_after_the_host_is_refused() {
    let site = Site::new();
    let words = ["executable", "/bin/true"];
    let mut job = launch(&site, "/usr/bin/env".as_ref(), "(blade7:ncpus=2:ngpus=1)", &words);
    job.run().is_refused(&["none of the job's vnodes is named after this host, n1"]);
}

#[test]
fn stepctl_check_counts_the_hook_only_if_it_is_enabled_for_each_launch() {
    let site = Site::new();
    site.write("qmgr", "#!/bin/sh\ncat hooks");
    site.shell("chmod +x qmgr; cp qmgr pbs_mom").run().succeeds();
    for (name, enabled, event, row) in [
        ("steprun", true, "execjob_launch", "installed    pbs"),
        ("steprun", false, "execjob_launch", "missing      pbs"),
        ("steprun", true, "execjob_begin", "missing      pbs"),
        ("pbs_cgroups", true, "execjob_launch", "missing      pbs"),
    ] {
        let listing = format!("Hook {name}\n    enabled = {enabled}\n    event = {event}\n");
        site.write("hooks", listing);
        let said = site.shell("PATH=$PWD:$PATH stepctl check").run().succeeds().stdout;
        assert!(said.contains(row), "{said}");
    }
}
