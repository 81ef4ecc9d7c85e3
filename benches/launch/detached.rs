//! Times background (`--async`) steps against the job queues pueue and gflow, and times
//! `stepctl usage` on a long history of ended steps.

use std::fs;
use std::process::Command;

use support::{Run, Site};

use crate::compare::{compare, print_ratio};

const ROUNDS: usize = 3;

/// The shell commands with which one job queue (steprun, pueue or gflow) takes part in the
/// benchmark.
struct Queue {
    /// The shell command that starts the job queue's daemon, if it has one. This is not timed.
    start: &'static str,
    /// The shell command that submits one trivial job, and prints the job's id.
    submit: &'static str,
    /// The shell command that returns once all the submitted jobs have succeeded. It may read the
    /// jobs' ids, as they were printed on submission, from the file `ids`.
    drain: &'static str,
}

/// The commands that use steprun as a job queue. Four steps run at once, because the benchmark's
/// node has four GPUs.
const STEPRUN: Queue = Queue {
    start: ":",
    submit: "steprun -Q --async --gres=gpu:1 /usr/bin/true",
    drain: "stepctl wait $(cat ids)",
};

const PUEUE: Queue = Queue {
    start: "pueued --daemonize; until pueue parallel 4; do sleep 0.1; done",
    submit: "pueue add --print-task-id /usr/bin/true",
    drain: "pueue wait --quiet --status success",
};

/// gflow's `process` executor is faster than its default, which opens a tmux session for each job.
/// gflow finds no GPU without a real driver, so it runs all the jobs at once.
const GFLOW: Queue = Queue {
    start: r#"mkdir -p .config/gflow
        printf '[daemon]\nhost = "127.0.0.1"\n[executor]\ntype = "process"\n' >.config/gflow/gflow.toml
        gflowd start; until ginfo; do sleep 0.1; done"#,
    // The job's command, `true`, is given without its path, because gflow's `gbatch` would read a
    // path as the name of a script.
    submit: "gbatch true",
    drain: "until [ $(gqueue --all --states Finished --output csv | wc -l) -gt 200 ]; do sleep 0.1; done",
};

/// Returns the seconds that it takes to submit 200 jobs to `queue` and to wait until all have ended.
/// The queue gets a home, a network and a PID namespace of its own, whose end also ends its daemon.
fn seconds_for_200_jobs(queue: &Queue) -> f64 {
    let ledger = tempfile::tempdir_in("/dev/shm").unwrap();
    let site = Site::new().with_gpus(4).set("state_dir", &format!("{:?}", ledger.path()));
    let Queue { start, submit, drain } = queue;
    let home = std::env::home_dir().unwrap();
    let cache = std::env::var_os("XDG_CACHE_HOME").map_or(home.join(".cache"), Into::into);
    let script = format!(
        "set -e; ip link set lo up; PATH=$PATH:$CACHE/pueue/bin:$CACHE/gflow/bin
        export HOME=$PWD XDG_RUNTIME_DIR=$PWD TMUX_TMPDIR=$PWD; echo \"PATH=$PATH\" >.profile
        {{ {start}; }} >daemon.log 2>&1
        began=$(date +%s%N)
        for job in $(seq 200); do {submit}; done >ids
        {drain} >&2
        echo $(($(date +%s%N) - began))"
    );
    let mut shell = site.command("unshare");
    shell.env("CACHE", cache.join("steprun"));
    shell.args(["--pid", "--net", "--fork", "--kill-child", "--mount-proc", "sh", "-c", &script]);
    shell.run().succeeds().stdout.trim().parse::<f64>().unwrap() / 1e9
}

pub fn against_pueue_and_gflow() {
    for (name, peer) in [("pueue", PUEUE), ("gflow", GFLOW)] {
        let mut ratios = Vec::new();
        let mut last_round = String::new();
        for _ in 0..ROUNDS {
            let ours = seconds_for_200_jobs(&STEPRUN);
            let theirs = seconds_for_200_jobs(&peer);
            ratios.push(ours / theirs);
            last_round = format!("{ours:.2} s / {theirs:.2} s");
        }
        let what = format!("200 detached steps / {name}");
        print_ratio(&what, "0.5", ratios.into_iter(), &last_round);
    }
}

/// Returns a test directory whose log of ended steps has `count` copies of a real step's record,
/// each with its own id. Half of the records are in the log's older file, as after a rotation.
fn site_with_history(count: usize) -> Site {
    let site = Site::new().with_gpus(1);
    site.steprun("--gres=gpu:1 /usr/bin/true --learning-rate 0.001").run().succeeds();
    let folder = site.history_folder(nix::unistd::geteuid().as_raw());
    let record = fs::read_to_string(folder.join("node,usage")).unwrap();
    for (file, ids) in [("node,usage.older", 0..count / 2), ("node,usage", count / 2..count)] {
        let lines = ids.map(|id| record.replace(r#""step":"0""#, &format!(r#""step":"{id}""#)));
        fs::write(folder.join(file), lines.collect::<String>()).unwrap();
    }
    assert_eq!(sum_by_user(&site).arg("--json").run().json()["users"][0]["runs"], count);
    site
}

fn sum_by_user(site: &Site) -> Command {
    site.stepctl("usage --local --since=7d --by-user")
}

pub fn usage_of_a_long_history() {
    let long = site_with_history(100_000);
    let short = site_with_history(10_000);
    let what = "usage --since of 100,000 steps / 10,000";
    compare(what, "11", 7, &mut sum_by_user(&long), &mut sum_by_user(&short));
}
