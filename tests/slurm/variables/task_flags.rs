//! Tests that steprun obeys the input variables of `srun` that control the tasks' output and
//! ending, such as `SLURM_LABELIO` and `SLURM_KILL_BAD_EXIT`.

use support::variables::WithVariables;
use support::{Run, Site};

#[test]
fn input_variables_are_defaults_that_a_flag_overrides() {
    let site = Site::new();
    let job = "SLURM_JOB_ID=7; SLURM_LABELIO=1; SLURM_OPEN_MODE=a; SRUN_OUTPUT=log";
    site.write("log", "before the requeue\n");
    site.steprun("echo after").with(job).run().prints(&[]);
    assert_eq!(site.read("log"), "before the requeue\n0: after\n");
    site.steprun("-o all echo hi").with(job).run().prints(&["0: hi"]);

    site.script("-O -n2", "[ $STEPRUN_RANK = 1 ] && exit 3; exec sleep 100")
        .with("SLURM_JOB_ID=7; SLURM_KILL_BAD_EXIT=1")
        .run()
        .exits(3)
        .says(&["ending the other task"]);
}

#[test]
fn input_variables_apply_once_and_only_in_a_slurm_job() {
    let site = Site::new();
    site.steprun("steprun echo hi")
        .with("SLURM_JOB_ID=7; SLURM_LABELIO=yes")
        .run()
        .prints(&["0: hi"]);
    for variables in [
        "SLURM_LABELIO=1",
        "SLURM_JOB_ID=7; SLURM_LABELIO=0",
        "SLURM_JOB_ID=7; SLURM_LABELIO=1; SLURM_STEP_ID=0",
    ] {
        site.steprun("echo hi").with(variables).run().prints(&["hi"]);
    }
}

#[test]
fn a_bad_value_is_laid_to_its_variable() {
    let site = Site::new();
    let mut step = site.steprun("true");
    step.with("SLURM_JOB_ID=7; SLURM_WAIT=soon").run().is_refused(&["SLURM_WAIT", "soon"]);
}
