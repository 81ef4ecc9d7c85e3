//! Tests of steps that start on a Slurm node without the environment variables of a job.

use support::managers::assert_that_a_login_gets_no_gpu;
use support::{Run, Site};

#[test]
#[ignore = "needs a guest with Slurm"]
fn the_real_daemon_keeps_its_gpus_from_a_login() {
    assert_that_a_login_gets_no_gpu("slurmd");
}

#[test]
#[ignore = "needs a guest with Slurm"]
fn a_process_that_is_confined_to_a_jobs_gpus_needs_none_of_its_variables() {
    let step = "srun --gres=gpu:1 env -i $(command -v steprun) /usr/bin/printenv STEPRUN_GPUS";
    Site::new().shell(step).run().prints(&["0"]);
}
