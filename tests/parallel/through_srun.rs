//! Steps in jobs of several nodes, with an `srun` that only records how it was called.

use std::process::Command;

use crate::support::{Run, Site};
use crate::{RANKS, SLURM_JOB, srun, under};

/// Prints the tasks of each node and the arguments, one to a line.
const RECORDER: &str = r#"#!/bin/sh
printf %s "$STEPRUN_SPREAD" > spread
env > environment
printf '%s\n' "$@"
"#;

fn site() -> Site {
    let site = Site::new();
    site.write("recorder", RECORDER);
    site.shell("install -D recorder tools/srun").run().succeeds();
    site
}

fn in_job(site: &Site, variables: &str, flags: &str) -> Command {
    let mut command = under(&format!("{SLURM_JOB} {variables}"), site.steprun(flags));
    command.env("PATH", format!("{}:/usr/bin:/bin", site.path("tools").display()));
    command
}

#[test]
fn srun_gets_one_copy_for_each_node_and_the_users_words_unchanged() {
    let site = site();
    let words = ["echo", "two words", "", "-n", "$HOME", "--"];
    let mut step = in_job(&site, "SLURM_CPUS_PER_TASK=1 SLURM_LABELIO=1", "-N2 -n4 -O -K -l");
    let called = step.args(words).run().succeeds().stdout;
    let called: Vec<&str> = called.lines().collect();
    let ours = called.iter().position(|word| word.ends_with("/steprun")).unwrap();
    assert_eq!(
        called[ours + 1..],
        [&["--label", "-N2", "-n4", "-O", "-K", "-l"], &words[..]].concat()
    );
    for flag in ["--nodes=2", "--ntasks=2", "--whole", "--cpu-bind=none", "--kill-on-bad-exit=1"] {
        assert!(called[..ours].contains(&flag), "{called:?}");
    }
    let environment = site.read("environment");
    assert!(!environment.contains("SLURM_CPUS_PER_TASK=") && !environment.contains("LABELIO"));
}

#[test]
fn tasks_are_shared_out_as_the_job_and_the_flags_say() {
    let uneven = "SLURM_NTASKS=3 SLURM_TASKS_PER_NODE=1,2 SLURM_JOB_CPUS_PER_NODE=1,8";
    for (job, flags, tasks) in [
        ("", "", [1, 1]),
        ("", "-n5", [3, 2]),
        ("", "--ntasks-per-node=3", [3, 3]),
        ("SLURM_NTASKS_PER_NODE=2", "", [2, 2]),
        ("SLURM_TASKS_PER_NODE=8(x2)", "-N2", [1, 1]),
        (uneven, "", [1, 2]),
        (uneven, "-n6", [1, 5]),
        (uneven, "--ntasks-per-node=1", [1, 1]),
    ] {
        let site = site();
        in_job(&site, job, &format!("-O {flags} true")).run().succeeds();
        let spread: serde_json::Value = serde_json::from_str(&site.read("spread")).unwrap();
        assert_eq!(spread["tasks"], serde_json::json!(tasks), "{job} {flags}");
    }
}

#[test]
fn a_copy_takes_its_share_and_the_jobs_defaults() {
    let site = site().with_gpus(2);
    let job = "SLURM_JOB_GPUS=0,1 SLURM_GPU_BIND=map_gpu:1,0 SLURM_CPUS_PER_TASK=1";
    in_job(&site, job, "-O -n4 true").run().succeeds();
    let script = "echo $STEPRUN_RANK/$STEPRUN_NTASKS $STEPRUN_GPUS ${SLURM_CPUS_PER_TASK:+set} $STEPRUN_SPREAD";
    let mut copy =
        under(&(srun(1, 0, [1, 1]) + " SLURM_STEP_GPUS=0,1"), site.script("-O -n4", script));
    copy.env("STEPRUN_SPREAD", site.read("spread")).run().prints(&["2/4 1 set", "3/4 0 set"]);
}

#[test]
fn a_step_of_one_node_or_one_task_runs_here() {
    let site = site();
    for flags in ["-N1", "-n1"] {
        in_job(&site, "", flags).args(["sh", "-c", RANKS]).run().prints(&["0/1 0"]);
    }
}

#[test]
fn srun_chooses_among_the_nodes_that_are_left_for_a_step_that_is_exact_or_not_for_this_node() {
    let site = site().with_gpus(2);
    let called = |flags| {
        in_job(&site, "SLURM_JOB_GPUS=0,1", flags).args(["echo", "here"]).run().succeeds().stdout
    };
    assert!(called("-N2 -w n2").contains("--nodelist=n2\n--whole\n"));
    assert!(called("-n1 -w n2").contains("--exclude=n1\n--whole\n"));
    assert!(called("-N1 -n1 --exact --gres=gpu:1").contains("--gres=gpu:1\n--mem=0\n"));
    for stays in
        ["-x n2", "-n1 --exact --gres=gpu:1 -w n1", "-n1 --exact", "-n1 --exact --gpu-list=1"]
    {
        assert_eq!(called(stays), "here\n", "{stays}");
    }
}

#[test]
fn a_bad_request_never_reaches_srun() {
    let site = site().with_gpus(2);
    for (flags, phrase) in [
        ("-N3", "job 7 has 2 nodes"),
        ("-N2 -n1", "without a task"),
        ("-n5 --ntasks-per-node=2", "more than"),
        ("-n4 -O --gpu-bind=map_gpu:0,2", "out of range"),
        ("-n2 -G3", "does not divide"),
        ("-n4 -O -m cyclic", "--per-rank"),
        ("-N2 -x n2", "leave 1 node"),
        ("-x ./nodes", "reads no file of nodes"),
        ("-w n[1-2] -x n2", "both name n2"),
        ("-n2 --pty", "-N1"),
    ] {
        in_job(&site, "SLURM_JOB_GPUS=0,1", flags).arg("true").run().is_refused(&[phrase]);
    }
    site.steprun("-N2 true").run().is_refused(&["only this node"]);
}

#[test]
fn a_dry_run_names_the_call_and_does_not_make_it() {
    let site = site();
    let outcome = in_job(&site, "", "-O -n3 --dry-run --json").run();
    let plan = outcome.says(&["tasks on each node: 2,1", "srun --nodes=2"]).json();
    assert_eq!(plan["tasks"].as_array().unwrap().len(), 2);
    assert!(!site.path("spread").exists());
}

#[test]
fn under_another_manager_the_refusal_gives_the_line_to_use() {
    let site = Site::new();
    let host = nix::unistd::gethostname().unwrap();
    let nodes = site.write("nodes", format!("{}\nother\n", host.display()));
    let job =
        format!("PBS_JOBID=7.server PBS_ENVIRONMENT=PBS_BATCH PBS_NODEFILE={}", nodes.display());
    under(&job, site.steprun("-n2 true")).run().is_refused(&["2 nodes", "-N1", "ppr:1:node"]);
    under(&job, site.script("-N1", RANKS)).run().prints(&["0/1 0"]);
}
