//! Tests of sweeps in a made-up Slurm job of the nodes `n1` and `n2`. A stand-in for `srun` starts,
//! on this machine, the steprun that runs each node's share of the sweep's items.
//! `tests/slurm/jobs/sweeps.rs` uses the real `srun`.

use support::{Outcome, Run, Site, isolated};

/// A stand-in for `srun` that logs its call. Before the command, it sources the test's file
/// `on-NODE` if there is one.
const SRUN: &str = r#"#!/bin/sh
while [ "${1#--}" != "$1" ]; do
    case $1 in --nodelist=*) export SLURMD_NODENAME=${1#*=} ;; --gres=*) gres=$1 ;; esac
    shift
done
echo $SLURMD_NODENAME $gres >>calls
export SLURM_STEP_ID=4${SLURMD_NODENAME#n} SLURM_STEP_GPUS=$SLURM_JOB_GPUS
[ ! -e on-$SLURMD_NODENAME ] || . ./on-$SLURMD_NODENAME
exec "$@"
"#;

/// A stand-in for `scontrol`, which says that the job has two GPUs on `n1` and one on `n2`.
const SCONTROL: &str = "#!/bin/sh
echo 'JobId=7 JobName=a
     Nodes=n1 CPU_IDs=0-1 Mem=64 GRES=gpu:v100:2(IDX:0-1)
     Nodes=n2 CPU_IDs=0-1 Mem=64 GRES=gpu:v100:1(IDX:0)'
";

const JOB: &str = "export PATH=$PWD/tools:$PATH SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=2 \
    SLURM_JOB_NODELIST=n[1-2] SLURMD_NODENAME=n1 SLURM_NODEID=0 SLURM_PROCID=0 SLURM_LOCALID=0 \
    SLURM_JOB_GPUS=0,1";

fn site() -> Site {
    let site = Site::new().with_gpus(2);
    site.write("srun", SRUN);
    site.write("scontrol", SCONTROL);
    site.shell("install -D -t tools srun scontrol").run().succeeds();
    site
}

fn in_job(site: &Site, script: &str) -> Outcome {
    site.command("timeout").args(["100", "sh", "-c", &format!("{JOB}\n{script}")]).run()
}

#[test]
fn each_node_is_asked_once_for_the_gpus_that_the_job_has_there() {
    let site = site();
    site.write("on-n1", "echo printed by a task prolog");
    in_job(&site, "steprun --array=1-3 --gres=gpu:1 echo {}").prints(&[
        "1",
        "2",
        "3",
        "printed by a task prolog",
    ]);
    in_job(&site, "cat calls; rm calls").prints(&["n1 --gres=gpu:2", "n2 --gres=gpu:1"]);
    in_job(&site, "steprun --array=1-3 --gres=none --confine-devices=step -x n1 echo >out; cat calls; rm calls")
        .prints(&["n2 --gres=none"]);

    in_job(&site, "steprun --array=1-3 --gres=gpu:1 --dry-run")
        .succeeds()
        .says(&["each item runs on one of the nodes n1, n2", "as a Slurm step: srun"]);
    in_job(&site, "steprun --array=1-3 --dry-run echo {.}").is_refused(&["GNU parallel"]);
    in_job(&site, "steprun --array=1-2 -N1 --local echo {}").prints(&["1", "2"]);
    assert!(!site.path("calls").exists());
}

#[test]
fn a_node_that_refuses_the_items_is_left_out() {
    let site = site();
    site.write("on-n2", "export SLURM_STEP_GPUS=0");
    // The sweep's item 1 keeps running until steprun has said that the sweep goes on without the
    // node `n2`, which has too few GPUs for any item.
    site.write("item", "echo $SLURMD_NODENAME; until grep -q without said; do sleep 0.05; done");
    in_job(&site, "steprun --array=1-3 --gres=gpu:2 sh item 2>said").prints(&["n1", "n1", "n1"]);
    assert!(site.read("said").contains("the sweep goes on without n2"));
}

#[test]
fn where_srun_starts_no_runner_the_items_run_on_this_node_with_a_warning() {
    let site = site();
    site.write("on-n1", "exit 1");
    site.write("on-n2", "exit 1");
    in_job(&site, "steprun --array=1-2 echo {}")
        .prints(&["1", "2"])
        .says(&["srun did not start the sweep, so this is not a Slurm step"]);
    let said = in_job(&site, "steprun --array=1-2 -w n2 echo {}");
    assert_eq!(said.exits(1).says(&["step on n2 has ended with status 1"]).stdout, "");
}

#[test]
fn an_item_whose_output_cannot_be_written_is_not_done() {
    let site = site();
    in_job(&site, "steprun --array=1-9 --joblog=log echo {} >/dev/full")
        .exits(125)
        .says(&["cannot write the items' output: No space left", "0 of 9 items done"]);
    in_job(&site, "steprun --array=1-9 --joblog=log --resume echo {} | wc -l").prints(&["9"]);
}

#[test]
fn cancelling_a_detached_sweep_ends_its_items_on_every_node() {
    isolated(|| {
        let site = site();
        site.write(
            "item",
            "trap 'echo saved; exit' TERM; touch at-$SLURMD_NODENAME; while :; do sleep 0.1; done",
        );
        // Give each node one GPU, so that the sweep's first item fills its node and the second goes
        // to the other node.
        site.write("on-n1", "export SLURM_STEP_GPUS=1");
        site.write("on-n2", "export SLURM_STEP_GPUS=0");
        let script = "export XDG_STATE_HOME=$PWD/home
            id=$(steprun -Q --async --array=1-9 --gres=gpu:1 --joblog=log sh item) || exit
            until [ -e at-n1 -a -e at-n2 ]; do sleep 0.05; done
            stepctl cancel $id; stepctl wait $id; echo $?; stepctl logs $id | grep -c saved";
        in_job(&site, script).prints(&["143", "2"]);
        assert_eq!(site.read("log").matches(r#""interrupted":true"#).count(), 2);
    });
}

#[test]
fn the_manuals_script_runs_each_item_once_however_often_the_job_is_requeued() {
    let site = site();
    let page = include_str!("../../../docs/sweeps.md");
    let script = page.split("```bash\n").nth(1).unwrap().split("```").next().unwrap();
    let twice =
        format!("ln -s /bin/echo train\n{script}{script}cat logs/* | wc -l; cat logs/seed40.out");
    in_job(&site, &twice).prints(&["40", "--seed 40"]).says(&["40 of 40 items done"]);
}
