//! What real steps get while others run.

use crate::support::{Run, Site, eventually};

#[test]
fn exact_holds_the_gpus_that_the_job_gives_each_task() {
    let job = [
        ("SLURM_JOB_ID", "7"),
        ("SLURM_JOB_GPUS", "0,1"),
        ("SLURM_NTASKS", "2"),
        ("SLURM_CPUS_ON_NODE", "2"),
    ];
    let script = "echo $CUDA_VISIBLE_DEVICES >> gpus; until [ -e done ]; do sleep 0.02; done";
    for (default, flag) in
        [("SLURM_GPUS_PER_TASK", "--exact"), ("SLURM_NTASKS_PER_GPU", "--exclusive")]
    {
        let site = Site::new().with_gpus(2).set("cpu.unit", "'thread'");
        let start = |_| {
            site.script(&format!("-n1 {flag}"), script).envs(job).env(default, "1").spawn().unwrap()
        };
        let steps = [0, 1].map(start);
        eventually("both run", || site.read("gpus").lines().count() == 2);
        site.write("done", "");
        steps.into_iter().for_each(|mut step| assert!(step.wait().unwrap().success()));
        site.shell("cat gpus").run().prints(&["0", "1"]);
    }
}
