//! Runs the command lines of `comparison/lines.txt` through plain `srun` with steprun's SPANK
//! plugin installed. The plugin must not change the result of any correct line.

use support::Outcome;
use support::slurm::{SLURM, constrains_devices};

use super::{task, with_plugin};
use crate::comparison::comparisons;

/// An `srun` command line that must fail before it starts any task.
struct Failure {
    /// A piece of the failing `srun` command line that identifies it, since no other tested line
    /// has that piece.
    flags: &'static str,
    status: i32,
    /// A part of the error message that the failing `srun` command line must give.
    says: &'static str,
}

const fn fails(flags: &'static str, status: i32, says: &'static str) -> Failure {
    Failure { flags, status, says }
}

/// The `srun` command lines that fail with or without `ConstrainDevices`. Status 125 is the
/// plugin's refusal. The other statuses and their messages are Slurm's own.
const FAILURES: [Failure; 12] = [
    fails("-n17", 1, "More processors requested than permitted"),
    fails("-c17", 1, "Requested nodes are busy"),
    fails("gpu:5", 1, "Invalid generic resource"),
    fails("a100:3", 1, "Invalid generic resource"),
    fails("-n3 -c2 --gpu-bind=per_task:2", 125, "needs 6 GPUs for 3 tasks"),
    fails("map_gpu:3,2,1,4,3", 125, "GPU 4 is out of range"),
    fails("mask_gpu:2,0xFF", 125, "GPUs 4-7 are out of range"),
    fails("mask_gpu:10", 125, "reads differently in hex and in decimal"),
    fails("map_cpu:16", 192, "CPU binding outside of job step allocation"),
    fails("mask_cpu:1ffff", 192, "CPU binding outside of job step allocation"),
    fails("-c9 --threads-per-core=1", 1, "More processors requested than permitted"),
    fails("-c2 --cpus-per-gpu=2", 1, "mutually exclusive"),
];

/// Without `ConstrainDevices`, Slurm reads a list of GPUs by the node's numbers, not the step's. So
/// these `srun` command lines name GPUs that their step does not have.
const FAILURES_WITH_OPEN_DEVICES: [Failure; 1] =
    [fails("a100:2 --gpu-bind=map_gpu:1,0", 125, "does not specify any")];

fn expected_failure(flags: &str) -> Option<&'static Failure> {
    let mut failures = Vec::from_iter(&FAILURES);
    if !constrains_devices() {
        failures.extend(&FAILURES_WITH_OPEN_DEVICES);
    }
    failures.into_iter().find(|failure| flags.contains(failure.flags))
}

/// Returns the `CPUS@GPUS` that each task printed, in the order of the ranks.
fn placements(step: &Outcome) -> String {
    let mut tasks: Vec<_> = step.stdout.lines().filter_map(|line| line.split_once(' ')).collect();
    tasks.sort_by_key(|(rank, _)| rank.parse::<usize>().unwrap());
    tasks.iter().map(|(_, placement)| *placement).collect::<Vec<_>>().join(" ")
}

#[test]
#[ignore = "needs a guest with the plugin and minutes"]
fn every_correct_line_of_the_comparison_keeps_slurms_result() {
    with_plugin("");
    let job = SLURM.job("alice", "--exclusive --gres=gpu:4 --mem=1000");
    let mut surprises = Vec::new();
    for line in comparisons() {
        // `--immediate` bounds the wait of an `srun` that asks for more CPUs than the job has. Such
        // an `srun` may wait whether or not steprun's SPANK plugin is installed.
        let step = job.run(&format!("srun --immediate=30 {} {}", line.flags, task()));
        let is_expected = match expected_failure(line.flags) {
            Some(Failure { status, says, .. }) => {
                step.status == Some(*status) && step.stdout.is_empty() && step.stderr.contains(says)
            }
            None => step.status == Some(0) && placements(&step) == line.srun,
        };
        if !is_expected {
            surprises.push(format!("{}: {step:?}", line.flags));
        }
    }
    assert!(surprises.is_empty(), "{}", surprises.join("\n"));
}
