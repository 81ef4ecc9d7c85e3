//! Tests of sweeps in a real Slurm job. On each node, all the sweep's items run within one Slurm
//! step.

use std::process::Command;

use serde_json::Value;
use support::slurm::SLURM;
use support::{Run, Site, eventually};

/// Writes `script` to the file `item` in the test's directory, which the job can also use. Returns
/// the start of a command line that changes to that directory.
fn with_item(site: &Site, script: &str) -> String {
    let until_exists = "until_exists() { until [ -e $1 ]; do sleep 0.2; done; }";
    site.write("item", format!("{until_exists}\n{script}"));
    format!("cd {};", site.path("").display())
}

/// Returns the lines of the sweep's job log.
fn logged(site: &Site) -> Vec<Value> {
    site.read("log").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn as_root(script: &str) {
    Command::new("sh").args(["-ec", script]).run().succeeds();
}

fn node_of(log: &[Value], index: i32) -> &Value {
    &log.iter().find(|line| line["index"] == index).unwrap()["node"]
}

#[test]
#[ignore = "needs a guest with two Slurm nodes"]
fn each_item_goes_to_a_node_with_room_in_one_step_for_each_node_and_one_log() {
    let job = SLURM.job("alice", "-N2 -c2 --gres=gpu:v100:1");
    let site = Site::new();
    // The sweep's item 1 keeps its node's only GPU until the other node has run all the other
    // items.
    let cd = with_item(
        &site,
        "[ $1 != 1 ] || for other in 2 3 4 5 6; do until_exists ran$other; done
        echo $1 $(hostname) $(probe | cut -d' ' -f3) >ran$1; [ $1$STEPRUN_ITEM_ATTEMPT != 41 ]",
    );
    let flags = "--array=1-6 --gres=gpu:1 --retries=1 --joblog=log -o out-%s";
    job.run(&format!("{cd} steprun {flags} sh item {{}}")).succeeds();
    let log = logged(&site);
    assert_eq!(log.len(), 7);
    for index in 1..=6 {
        assert_eq!(node_of(&log, index) == node_of(&log, 1), index == 1, "{log:#?}");
        let expected = format!("{index} {} gpus=0\n", node_of(&log, index).as_str().unwrap());
        assert_eq!(site.read(&format!("ran{index}")), expected);
    }
    job.run(&format!("{cd} ls out-* | wc -l")).prints(&["7"]);
    job.run("srun -N1 -n1 printenv SLURM_STEP_ID").prints(&["2"]);

    // Any bytes must survive the trip through `srun`, in the value of a sweep's item and in the
    // item's output.
    let long = "x".repeat(100_000).into_bytes();
    let list = [&b"caf\xe9 'a' $b\n"[..], &long, b"\nsteprun-event \"Ready\"\n"].concat();
    site.write("list", &list);
    let noise = "head -c 300000 /dev/urandom >noise";
    let sweep = "steprun -w second --array=%1 --each-line=-";
    job.run(&format!(r"{cd} {sweep} printf '%s\n' {{}} <list | cmp - list")).succeeds();
    job.run(&format!("{cd} {noise}; steprun --array=1 cat noise | cmp - noise")).succeeds();

    let said = job.run("steprun --array=1-9 --gres=gpu:2 true").is_refused(&["--gres=gpu:2"]);
    assert_eq!(said.stderr.matches("error:").count(), 1, "{said:?}");
    job.run("steprun -N2 -n2 --array=7-8 sh -c 'echo {} $(hostname)'")
        .prints(&["7 guest", "7 second", "8 guest", "8 second"]);
}

#[test]
#[ignore = "needs a guest with two Slurm nodes"]
fn in_a_job_of_one_node_items_get_slurms_signals_and_its_time_to_save() {
    let job = SLURM.job("alice", "-N1 -c2");
    job.run("steprun --local --array=1-2 true").succeeds();
    job.run("srun printenv SLURM_STEP_ID").prints(&["0"]);

    let site = Site::new();
    let cd = with_item(
        &site,
        "trap 'echo USR1 >>got$1' USR1; trap 'sleep 2; echo TERM >>got$1; exit' TERM
        echo ready; while :; do sleep 0.2; done",
    );
    job.start(&format!("{cd} steprun --array=1-9%2 sh item {{}}")).lines(2);
    as_root(&format!("scancel --signal=USR1 {}", job.id));
    eventually("both items get it", || site.read("got1") + &site.read("got2") == "USR1\nUSR1\n");
    job.cancel();
    assert_eq!([site.read("got1"), site.read("got2")], ["USR1\nTERM\n"; 2]);
}

/// While this value lives, every process of the node `second` is frozen, and Slurm has the node as
/// down.
struct FailedNode;

impl FailedNode {
    fn fail() -> Self {
        as_root(
            "echo 1 | tee /sys/fs/cgroup/second/cgroup.freeze /sys/fs/cgroup/*/second_*/cgroup.freeze
            scontrol update nodename=second state=down reason=test",
        );
        Self
    }
}

impl Drop for FailedNode {
    fn drop(&mut self) {
        as_root(
            "echo 0 | tee /sys/fs/cgroup/second/cgroup.freeze /sys/fs/cgroup/*/second_*/cgroup.freeze
            scontrol update nodename=second state=resume",
        );
    }
}

#[test]
#[ignore = "needs a guest with two Slurm nodes"]
fn the_items_of_a_failed_node_are_not_done_and_a_resume_runs_them() {
    let site = Site::new();
    let cd = with_item(&site, "hostname; echo $1 >at-$(hostname); until_exists go-$(hostname)");
    let sweep = format!("{cd} steprun --array=1-6 --gres=gpu:1 --joblog=log --resume sh item {{}}");
    let job = SLURM.job("alice", "-N2 --no-kill -c2 --gres=gpu:v100:1");
    let started = job.start(&sweep);
    assert_eq!(started.lines(2), ["guest", "second"]);
    eventually("an item runs there", || site.read("at-second").ends_with('\n'));
    let lost = site.read("at-second").trim().to_owned();

    let failed = FailedNode::fail();
    site.write("go-guest", "");
    let said = started.wait().says(&["step on second has ended", "5 of 6 items done"]);
    assert_ne!(said.status, Some(0));
    let mut log = logged(&site);
    log.retain(|line| line["interrupted"] == true);
    assert!(log.len() == 1 && log[0]["item"] == lost && log[0]["node"] == "second", "{log:#?}");

    // The sweep must run on the remaining node, although the job's variables still name the node
    // that has failed.
    job.run(&sweep).prints(&["guest"]);
    assert_eq!(site.read("at-guest").trim(), lost);
    site.write("go-second", "");
    drop(failed);
}
