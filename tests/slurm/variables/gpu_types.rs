//! Tests that the GPU types of a cluster's Slurm, such as `a100l`, work in steprun's flags beside
//! the types that steprun knows.

use support::slurm::BATCH;
use support::variables::WithVariables;
use support::{Outcome, Run, Site};

/// Returns a test fixture with three GPUs, all of type `a100` in steprun's config.
fn site() -> Site {
    let mut site = Site::new();
    for file in ["zero", "full", "random"] {
        site = site.with_gpu(&format!("file = '/dev/{file}'\ntype = 'a100'"));
    }
    site.write("slurm.conf", "");
    with_scontrol(site, "exit 1")
}

fn with_scontrol(site: Site, script: &str) -> Site {
    site.write("scontrol", format!("#!/bin/sh\necho \"$*\" >>calls\n{script}"));
    site.shell("chmod +x scontrol").run().succeeds();
    site
}

/// Runs a step in a job that has GPUs 1 and 2. Each task prints its GPUs.
fn gpus(site: &Site, variables: &str, flags: &str) -> Outcome {
    let step = format!("PATH=$PWD:$PATH steprun --local -O {flags} printenv STEPRUN_GPUS");
    let mut command = site.shell(&step);
    command.env("SLURM_CONF", site.path("slurm.conf"));
    command.with(&format!("{BATCH};SLURM_JOB_GPUS=1,2;{variables}")).run()
}

#[test]
fn the_type_that_the_job_asked_for_is_that_of_its_gpus() {
    let site = site();
    for variable in ["SLURM_GPUS_PER_TASK=a100l:1", "SLURM_TRES_PER_TASK=gres/gpu:a100l=1"] {
        gpus(&site, variable, "-n2").prints(&["1", "2"]);
    }
    for flag in ["--gres=gpu:a100l:1", "--gres=gpu:a100:1"] {
        gpus(&site, "SLURM_GPUS_PER_NODE=a100l:2", flag).prints(&["1"]);
    }
    gpus(&site, "SLURM_GPUS_PER_NODE=a100l:2", "--gres=gpu:h100:1")
        .is_refused(&["too few of that type", "2 a100l (or a100)"]);
    assert!(!site.path("calls").exists());
}

#[test]
fn gres_conf_names_each_gpu() {
    let site = site();
    site.write(
        "gres.conf",
        "NodeName=n01 Name=gpu Type=other File=/dev/random
         NodeName=n02 Name=gpu Type=small File=/dev/zero
         NodeName=n02 Name=gpu Type=small File=/dev/full
         NodeName=n02 Name=gpu Type=a100l File=/dev/random",
    );
    gpus(&site, "", "--gres=gpu:a100l:1").prints(&["2"]);
    gpus(&site, "", "--gres=gpu:a100l:2").is_refused(&["too few of that type"]);
    gpus(&site, "SLURM_GPUS_PER_TASK=other:1", "").is_refused(&["too few of that type"]);
    assert!(!site.path("calls").exists());
}

#[test]
fn slurm_is_asked_only_for_a_type_that_nothing_else_explains() {
    let report = "echo '   JOB_GRES=gpu:a100:2,gpu:a100l:2
        Nodes=n01 CPU_IDs=0 Mem=32 GRES=gpu:a100l:1(IDX:1),gpu:a100:1(IDX:2)
        Nodes=n[02-03] CPU_IDs=0 Mem=32 GRES=gpu:a100:1(IDX:1),nic:1,gpu:a100l:2(IDX:2,4)'";
    let site = with_scontrol(site(), report);
    for flags in ["--gres=gpu:1", "--gres=gpu:a100:1"] {
        gpus(&site, "", flags).prints(&["1"]);
    }
    assert!(!site.path("calls").exists());
    gpus(&site, "", "--gres=gpu:a100l:1").prints(&["2"]);
    assert_eq!(site.read("calls"), "--details -- show job 12\n");
    gpus(&site, "", "--gres=gpu:a100:1,gpu:a100l:1").prints(&["1,2"]);
}
