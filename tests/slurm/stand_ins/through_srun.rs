//! Tests of steps in a made-up Slurm job of two nodes. A stand-in for `srun` either records how it
//! was called, or starts the steprun that `srun` would run on a node.

use std::process::Command;

use support::running::Running;
use support::slurm::{SLURM_JOB, srun};
use support::variables::{RANKS, under};
use support::{Run, Site, eventually, programs};

/// A stand-in for `srun` that saves its environment and `STEPRUN_SPREAD` to files, and prints its
/// arguments one to a line.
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
    let steprun_at = called.iter().position(|word| word.ends_with("/steprun")).unwrap();
    assert_eq!(
        called[steprun_at + 1..],
        [&["--label", "-N2", "-n4", "-O", "-K", "-l"], &words[..]].concat()
    );
    for flag in ["--nodes=2", "--ntasks=2", "--whole", "--cpu-bind=none", "--kill-on-bad-exit=1"] {
        assert!(called[..steprun_at].contains(&flag), "{called:?}");
    }
    let environment = site.read("environment");
    for name in ["SLURM_CPUS_PER_TASK=", "SLURM_LABELIO="] {
        assert!(!environment.lines().any(|line| line.starts_with(name)), "{name}");
    }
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

/// A stand-in for `srun` that saves its flags and runs its command as `slurmstepd` would, with none
/// of the file descriptors of the process that ran `srun`.
const STARTER: &str = r#"#!/bin/sh
while [ "${1#--}" != "$1" ]; do echo "$1" >>flags; shift; done
SLURM_STEP_ID=41 SLURM_LOCALID=0 SLURM_STEP_GPUS=$SLURM_JOB_GPUS "$@" </dev/null >/dev/null 2>&1 7>&-
"#;

fn site_that_starts_copies() -> Site {
    let site = Site::new().with_gpus(2);
    site.write("starter", STARTER);
    site.shell("install -D starter tools/srun").run().succeeds();
    site
}

#[test]
fn a_step_of_one_node_or_one_task_is_a_slurm_step_on_this_node() {
    for flags in ["-N1", "-n1", "-x n2", "-n1 --exact", "-n1 --exact --gpu-list=1"] {
        let site = site_that_starts_copies();
        let script = format!("{RANKS}; echo $SLURM_STEP_ID $STEPRUN_STEP_ID");
        let mut step = in_job(&site, "SLURM_JOB_GPUS=0,1", flags);
        let outcome = step.args(["sh", "-c", &script]).run().prints(&["0/1 0", "41 0"]);
        assert_eq!(outcome.stderr, "");
        assert!(site.read("flags").contains("--nodelist=n1\n--overlap\n"), "{flags}");
    }
}

#[test]
fn the_copy_has_the_callers_plan_hold_descriptors_and_status() {
    let site = site_that_starts_copies();
    let script = "echo typed | steprun -N1 --gpu-list=1 --mem=10M sh -c '
            cat; echo $STEPRUN_GPUS $STEPRUN_MEMORY >&7
            stepctl steps | grep -o \"holds GPU 1\" | uniq
            exit 3' 7>&1
        echo status $?; stepctl usage --json | grep -c '\"status\": 3'";
    let mut shell = under(&format!("{SLURM_JOB} SLURM_JOB_GPUS=0,1"), site.shell(script));
    let path = format!("{}:{}:/usr/bin:/bin", site.path("tools").display(), programs().display());
    shell.env("PATH", path).run().prints(&["typed", "1 10M", "holds GPU 1", "status 3", "1"]);
}

#[test]
fn a_step_is_local_when_asked_and_with_a_warning_where_srun_is_missing_or_fails() {
    let site = site_that_starts_copies();
    for (variables, flags) in [("", "-N1 --local"), ("STEPRUN_SLURM_STEPS=false", "-N1")] {
        let outcome =
            in_job(&site, variables, flags).args(["echo", "here"]).run().prints(&["here"]);
        assert_eq!(outcome.stderr + &site.read("flags"), "");
    }
    in_job(&site, "STEPRUN_SLURM_STEPS=maybe", "-N1 true").run().is_refused(&["true or false"]);

    site.shell("ln -sf /bin/false tools/srun").run().succeeds();
    let failed = in_job(&site, "", "-N1 printenv STEPRUN_STEP_ID").run();
    failed.says(&["srun did not start the step", "sacct"]).prints(&["2"]);
    let missing = in_job(&site, "", "-N1 /bin/echo here").env("PATH", "/nowhere").run();
    missing.says(&["srun is not in PATH", "sacct"]).prints(&["here"]);
}

#[test]
fn a_line_that_only_srun_can_lay_out_goes_to_it_unless_that_would_lose_a_check() {
    let site = site().with_gpus(2);
    let job = "SLURM_JOB_GPUS=0,1";
    for line in ["-n4 -O -m cyclic a", "-n1 a : -n1 -c2 b", "--het-group=1 -l a"] {
        let outcome = in_job(&site, job, line).run().says(&["by its own rules"]).succeeds();
        assert_eq!(outcome.stdout.replace('\n', " ").trim(), line);
        in_job(&site, job, &format!("--dry-run {line}")).run().says(&["by its own"]).prints(&[]);
    }
    for (variables, line, phrase) in [
        ("", "-n4 -O -m cyclic --gpu-bind=map_gpu:1,0 a", "--gpu-bind=map_gpu:1,0"),
        ("SLURM_GPU_BIND=map_gpu:1,0", "-n4 -O -m cyclic a", "SLURM_GPU_BIND"),
        ("", "-n1 a : --gres=gpu:0.5 b", "--gres=gpu:0.5"),
        ("", "--het-group=1 --report a", "--report"),
        ("", "--het-group=1 --time=2h a", "--time=2h"),
        ("STEPRUN_GRES_INHERIT=none", "--het-group=1 a", "gres.inherit"),
    ] {
        in_job(&site, &format!("{job} {variables}"), line).run().is_refused(&[phrase]);
    }
}

/// Returns the arguments that a step with these flags passes to `srun`, one to a line.
fn srun_arguments(site: &Site, flags: &str) -> String {
    in_job(site, "SLURM_JOB_GPUS=0,1", flags).args(["echo", "here"]).run().succeeds().stdout
}

#[test]
fn srun_chooses_among_the_nodes_that_are_left_for_a_step_that_is_exact_or_not_for_this_node() {
    let site = site().with_gpus(2);
    assert!(srun_arguments(&site, "-N2 -w n2").contains("--nodelist=n2\n--whole\n"));
    assert!(srun_arguments(&site, "-n1 -w n2").contains("--exclude=n1\n--whole\n"));
    assert!(
        srun_arguments(&site, "-N1 -n1 --exact --gres=gpu:1").contains("--mem=0\n--gres=gpu:1\n")
    );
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

/// Returns how a step on all the job's nodes asks `srun` for GPUs, and whether it ran `scontrol`.
/// `record` is what a stand-in for `scontrol` prints.
fn gpu_request(site: &Site, job: &str, record: &str) -> (String, bool) {
    site.write("script", format!("#!/bin/sh\ntouch asked\necho '{record}'\n"));
    site.shell("rm -f asked; install script tools/scontrol").run().succeeds();
    let mut step = in_job(site, &format!("SLURM_JOB_GPUS=0,1 {job}"), "-O true");
    let called = step.env("SLURM_CONF", site.path("slurm.conf")).run().succeeds().stdout;
    let environment = site.read("environment");
    let mut words = called.lines().chain(environment.lines());
    let request = words.find(|word| word.starts_with("--gres") || word.contains("PER_SOCKET=1"));
    (request.unwrap_or_default().into(), site.path("asked").exists())
}

#[test]
fn slurm_is_asked_for_the_jobs_gpus_only_if_its_variables_leave_a_doubt() {
    const EVERY_GPU: &str = "SLURM_GPUS_PER_SOCKET=1";
    let even = "Nodes=n[1-3] GRES=gpu:2(IDX:0-1)";
    let uneven =
        "Nodes=n1 GRES=gpu:2(IDX:0-1)\nNodes=n2 GRES=gpu:3(IDX:0-2)\nNodes=n3 GRES=gpu:1(IDX:0)";
    let site = site().with_gpus(3);
    site.write("slurm.conf", "GresTypes=gpu");
    for (job, record, request, is_asked) in [
        ("", "", "", false),
        ("SLURM_GPUS=4", "", "--gres=gpu:2", false),
        ("SLURM_GPUS=3", "", EVERY_GPU, false),
        ("SLURM_JOB_NUM_NODES=3 SLURM_GPUS=6", even, "--gres=gpu:2", true),
        ("SLURM_JOB_NUM_NODES=3 SLURM_GPUS=6", uneven, EVERY_GPU, true),
        ("SLURM_JOB_NUM_NODES=3 SLURM_GPUS=6", "", EVERY_GPU, true),
    ] {
        assert_eq!(gpu_request(&site, job, record), (request.into(), is_asked), "{job} {record}");
    }
}

#[test]
fn a_step_that_counts_its_gpus_keeps_the_jobs_other_devices() {
    let site = site().with_gpus(3);
    let record = "Nodes=n[1-2] GRES=gpu:2(IDX:0-1),nic:1(IDX:0),disk(CNT:5)";
    site.write("slurm.conf", "GresTypes=gpu,nic,disk");
    site.write("gres.conf", "Name=disk Count=9");
    assert_eq!(gpu_request(&site, "SLURM_GPUS=4", record), ("--gres=gpu:2".into(), false));
    site.write("gres.conf", "Name=nic File=/dev/infiniband/uverbs0");
    assert_eq!(gpu_request(&site, "SLURM_GPUS=4", record), ("--gres=gpu:2,nic:1".into(), true));
}

/// Makes the stand-in for `srun` run the shell commands `first` before it starts its command.
fn delay_copy(site: &Site, first: &str) {
    site.write("tools/srun", STARTER.replacen('\n', &format!("\n{first}\n"), 1));
}

#[test]
fn a_copy_shares_its_gpu_with_a_step_that_started_while_srun_was_starting_the_copy() {
    let site = site_that_starts_copies().of_16g_each();
    delay_copy(&site, "touch planned; until [ -e shared ]; do sleep 0.01; done");
    let on_gpu_0 = "SLURM_JOB_GPUS=0";
    let mut first = in_job(&site, on_gpu_0, "-N1 --gpu-memory=4G touch ran").spawn().unwrap();
    eventually("the first step calls srun", || site.path("planned").exists());
    let mut second = in_job(&site, on_gpu_0, "-N1 --local --gpu-memory=4G sh -c");
    let second = Running::start(second.arg("touch shared; echo started; cat"));
    eventually("the first step runs beside the second", || site.path("ran").exists());
    assert!(first.wait().unwrap().success());
    second.finish();
}

#[test]
fn a_copy_starts_nothing_if_its_callers_hold_is_gone_and_another_step_has_the_gpu() {
    let site = site_that_starts_copies();
    delay_copy(&site, "touch planned; until [ -e taken ]; do sleep 0.01; done");
    let on_gpu_0 = "SLURM_JOB_GPUS=0";
    let mut first = in_job(&site, on_gpu_0, "-N1 --gres=gpu:1 touch ran");
    let first = std::thread::spawn(move || first.run());
    eventually("the first step calls srun", || site.path("planned").exists());
    std::fs::remove_dir_all(site.path("state")).unwrap();
    let mut second = in_job(&site, on_gpu_0, "-N1 --local -I --gres=gpu:1 sh -c");
    let second = Running::start(second.arg("touch taken; echo started; cat"));
    first.join().unwrap().is_refused(&["GPU 0", "another step"]);
    assert!(!site.path("ran").exists());
    second.finish();
}
