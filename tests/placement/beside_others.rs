//! Tests of which CPUs and GPUs real, running steps get while other steps run beside them.

use std::os::unix::process::CommandExt;

use support::{NOBODY, Run, Site, eventually};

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
        let mut steps = Vec::new();
        for _ in 0..2 {
            let mut step = site.script(&format!("-n1 {flag}"), script);
            steps.push(step.envs(job).env(default, "1").spawn().unwrap());
        }
        eventually("both steps run", || site.read("gpus").lines().count() == 2);
        site.write("done", "");
        for mut step in steps {
            assert!(step.wait().unwrap().success());
        }
        site.shell("cat gpus").run().prints(&["0", "1"]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_step_that_asks_for_a_gpu_waits_while_another_user_holds_every_cpu() {
    let site = Site::new().with_gpus(1);
    site.shell("install -d -m 1777 state").run().succeeds();
    let cpus = steprun_discover::job::affinity().unwrap().len();
    let mut holder = site.command(site.install_programs().join("steprun"));
    holder.args(["--gres=none", &format!("-c{cpus}"), "sh", "-c"]).uid(NOBODY).gid(NOBODY);
    let script = "touch started; until [ -e done ]; do sleep 0.02; done";
    let mut holder = holder.arg(script).spawn().unwrap();
    eventually("the CPUs are held", || site.path("started").exists());

    let [plain, impatient] = ["true", "-I -G1 true"].map(|words| site.steprun(words).run());
    let mut waiter = site.shell("exec steprun -G1 true 2> said").spawn().unwrap();
    eventually("the step says that it waits", || !site.read("said").is_empty());
    site.write("done", "");
    assert!(holder.wait().unwrap().success() && waiter.wait().unwrap().success());
    plain.is_refused(&[&format!("other users hold {cpus} of {cpus}")]);
    impatient.is_refused(&["held by"]);
}
