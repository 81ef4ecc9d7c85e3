//! Runs the same batch scripts with `srun` and with steprun, on one node and on two. Both programs
//! must give the result that the test expects.

use support::eventually;

use super::cluster::{Job, Launcher, STEPRUNS, shell};

const LAUNCHERS: [Launcher; 3] = [Launcher::Srun, Launcher::Steprun, Launcher::SteprunWithHelper];
const NODES: [&str; 2] = ["guest", "second"];

/// A task that logs the signals it gets, in a file named for its node. After `SIGTERM` it takes two
/// seconds to save its work.
const CHECKPOINTING_TASK: &str = r#"bash -c 'log=$SLURMD_NODENAME.log
    trap "echo USR1 >>$log" USR1
    trap "echo TERM >>$log; ending=yes" TERM
    echo ready >>$log
    mkfifo $log.never; exec 3<>$log.never
    until [ "$ending" ]; do read -t 0.5 -u 3; done
    for half_second in 1 2 3 4; do read -t 0.5 -u 3; done
    echo saved >>$log'"#;

/// A job that runs `CHECKPOINTING_TASK` on each of its nodes.
struct CheckpointingJob {
    job: Job,
    launcher: Launcher,
    nodes: usize,
}

impl CheckpointingJob {
    fn logs(&self) -> Vec<String> {
        let logs = NODES.map(|node| self.job.site.read(&format!("{node}.log")));
        logs.iter().filter(|log| !log.is_empty()).map(|log| log.replace('\n', " ")).collect()
    }

    /// Waits until the job's task on each node has written `word` to its log file.
    fn wait_for(&self, word: &str) {
        eventually(&format!("{:?} on {} nodes logs {word}", self.launcher, self.nodes), || {
            self.logs().iter().filter(|log| log.contains(word)).count() == self.nodes
        });
    }

    /// Waits for the job's end, and asserts on each task's whole log and on the job's state.
    fn ends_with(&self, log: &str, state: &str) {
        self.job.wait_until_off_its_nodes();
        let mut logs = self.logs();
        // At a time limit, Slurm itself sends SIGTERM twice, and a task may get both.
        if state == "TIMEOUT" {
            for log in &mut logs {
                *log = log.replace("TERM TERM", "TERM");
            }
        }
        let context = format!("{:?}: {}", self.launcher, self.job.site.read("err"));
        assert_eq!(logs, vec![log; self.nodes], "{context}");
        assert_eq!(self.job.state(), state, "{context}");
    }
}

/// Starts a job on one node and on two, for each way of launching a step, and waits until all their
/// tasks are ready for signals.
fn checkpointing_jobs(options: &str) -> Vec<CheckpointingJob> {
    let mut jobs = Vec::new();
    for nodes in [1, 2] {
        for launcher in LAUNCHERS {
            let options = format!("-N{nodes} --ntasks-per-node=1 --mem=64M {options}");
            let job = Job::submit(launcher, &options, &format!("$LAUNCH {CHECKPOINTING_TASK}"));
            jobs.push(CheckpointingJob { job, launcher, nodes });
        }
    }
    for job in &jobs {
        job.wait_for("ready");
    }
    jobs
}

fn ids(jobs: &[CheckpointingJob]) -> String {
    jobs.iter().map(|each| each.job.id.as_str()).collect::<Vec<_>>().join(",")
}

/// Puts the guest's clock forward, since Slurm's time limits are whole minutes.
fn let_a_minute_pass() {
    shell("date --set='+65 seconds'");
}

#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn tasks_get_the_jobs_advance_signal_and_then_time_to_save_at_its_time_limit() {
    let jobs = checkpointing_jobs("--time=3 --signal=USR1@120");
    let_a_minute_pass();
    for job in &jobs {
        job.wait_for("USR1");
    }
    let_a_minute_pass();
    let_a_minute_pass();
    for job in &jobs {
        job.ends_with("ready USR1 TERM saved ", "TIMEOUT");
    }
}

#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn tasks_get_the_signal_of_scancel_and_time_to_save() {
    let jobs = checkpointing_jobs("");
    shell(&format!("scancel --signal=USR1 {}", ids(&jobs)));
    for job in &jobs {
        job.wait_for("USR1");
    }
    shell(&format!("scancel {}", ids(&jobs)));
    for job in &jobs {
        job.ends_with("ready USR1 TERM saved ", "CANCELLED");
    }
}

#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn tasks_get_time_to_save_when_their_job_is_requeued() {
    let jobs = checkpointing_jobs("--requeue");
    shell(&format!("scontrol requeuehold {}", ids(&jobs)));
    for job in &jobs {
        job.ends_with("ready TERM saved ", "PENDING");
    }
}

/// Slurm signals both the batch script and the step. A task must get the signal once, even if the
/// script forwards the signal that it got to steprun.
#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn a_script_that_passes_signals_on_does_not_double_them() {
    let scripts = [
        format!("exec steprun {CHECKPOINTING_TASK}"),
        format!("trap 'kill $(jobs -p); wait' TERM\nsteprun {CHECKPOINTING_TASK} & wait"),
    ];
    let launcher = Launcher::Steprun;
    let jobs = scripts.map(|script| CheckpointingJob {
        job: Job::submit(launcher, "-N1 -n1 --mem=64M", &script),
        launcher,
        nodes: 1,
    });
    for job in &jobs {
        job.wait_for("ready");
    }
    shell(&format!("scancel --batch --signal=USR1 {}", jobs[0].job.id));
    jobs[0].wait_for("USR1");
    shell(&format!("scancel {}", ids(&jobs)));
    jobs[0].ends_with("ready USR1 TERM saved ", "CANCELLED");
    jobs[1].ends_with("ready TERM saved ", "CANCELLED");
}

/// A task that uses 200M of memory for two seconds, and fails if it is killed.
const BIG: &str =
    "bash -c 'dd if=/dev/zero bs=200M count=1 status=none | sleep 2; [ $PIPESTATUS != 137 ]'";

#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn slurm_counts_and_limits_a_steps_memory_and_the_job_outlives_a_kill() {
    for nodes in [1, 2] {
        let options = format!("-N{nodes} --ntasks-per-node=1 --mem=380M");
        let script =
            format!("$LAUNCH --mem=50M {BIG} && echo unlimited || $LAUNCH --mem=300M {BIG}");
        let mut peaks = Vec::new();
        for launcher in LAUNCHERS {
            let job = Job::submit(launcher, &options, &script);
            job.outcome().prints(&[]);
            assert_eq!(job.state(), "COMPLETED");
            let steps = job.accounted_steps("state,maxrss");
            assert!(steps.len() == 2 && steps[0].starts_with("OUT_OF_MEMORY|"), "{steps:?}");
            let peak = steps[1].strip_prefix("COMPLETED|").unwrap();
            peaks.push(peak.parse::<f64>().unwrap() / f64::from(1 << 20));
        }
        assert!((200.0..220.0).contains(&peaks[0]), "{peaks:?}");
        assert!(peaks.iter().all(|peak| (peak / peaks[0] - 1.0).abs() < 0.1), "{peaks:?}");
    }
}

/// Each task tries to open every GPU.
#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn tasks_open_only_the_gpus_of_their_step() {
    for nodes in [1, 2] {
        for launcher in LAUNCHERS {
            let options = format!("-N{nodes} --ntasks-per-node=1 --gres=gpu:v100:2");
            let script = "for flag in --gres=none --gres=gpu:1 ''; do
                $LAUNCH $flag bash -c 'echo $0 opens $(probe devices)' \"[$flag]\"
            done";
            let expected = ["[--gres=none] opens", "[--gres=gpu:1] opens 0", "[] opens 0,1"];
            Job::run(launcher, &options, script).prints(&expected.repeat(nodes));
        }
    }
}

/// Checks what `--dry-run` says is enforced against what a task can really do: here, the task tries
/// to widen its CPU affinity and to open every GPU.
#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn a_dry_run_calls_enforced_just_what_the_tasks_cannot_break() {
    for nodes in [1, 2] {
        for launcher in STEPRUNS {
            let options = format!("-N{nodes} --ntasks-per-node=1 -c4 --gres=gpu:v100:2 --mem=380M");
            let flags = "-c2 --gres=gpu:1 --mem=50M";
            let script = format!(
                "steprun {flags} --dry-run >/dev/null 2>said
                 steprun --gres=none --dry-run >/dev/null 2>said-of-none
                 steprun {flags} sh -c 'taskset -c 0-15 nproc; probe devices'"
            );
            let job = Job::submit(launcher, &options, &script);
            let has_helper = launcher == Launcher::SteprunWithHelper;
            let widest = if has_helper { "2" } else { "4" };
            job.outcome().prints(&[widest, "0"].repeat(nodes));

            let said = job.site.read("said");
            let cpuset = if has_helper { "cpuset is enforced" } else { "cpuset is advisory" };
            for phrase in [cpuset, "device filter is enforced", "limit of 50M is enforced"] {
                assert!(said.contains(phrase), "{launcher:?}: no {phrase:?} in {said}");
            }
            assert!(job.site.read("said-of-none").contains("device filter is enforced"));
        }
    }
}
