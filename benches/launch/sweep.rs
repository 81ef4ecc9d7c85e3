//! A sweep of trivial items on four GPUs, against other queues that run four at once.

use std::collections::BTreeMap;
use std::process::Command;

use crate::compare::compare;
use crate::support::{Run, Site};

const PARALLEL: &str =
    "seq 1000 | HOME=$PWD parallel --will-cite -j4 --joblog theirs /usr/bin/true";
const SPOOLER: &str = "export TS_SOCKET=$PWD/socket; tsp -S 4
    for item in $(seq 1000); do tsp -n /usr/bin/true $item; done; tsp -w; tsp -K";

/// With a ledger in memory, as `/run/steprun` is.
fn installed(site: Site) -> (Site, tempfile::TempDir) {
    let ledger = tempfile::tempdir_in("/dev/shm").unwrap();
    site.install_programs();
    (site.set("state_dir", &format!("{:?}", ledger.path())), ledger)
}

fn ours(site: &Site, before: &str, items: usize) -> Command {
    let flags = format!("-Q --gres=gpu:1 --joblog=log --array=1-{items}");
    site.shell(&format!("rm -f log; exec {before} bin/steprun {flags} /usr/bin/true {{}}"))
}

pub fn against_other_queues() {
    let (site, _ledger) = installed(Site::new().with_gpus(4));
    let (sweep, parallel) = (&mut ours(&site, "", 1000), &mut site.shell(PARALLEL));
    compare("sweep of 1,000 / GNU parallel", "0.5", 5, sweep, parallel);
    let (confined, _ledger) = installed(Site::confined().with_device_files(4));
    let confined = &mut ours(&confined, "", 1000);
    compare("the same, confined / GNU parallel", "-", 3, confined, parallel);
    compare("sweep of 1,000 / task-spooler", "-", 3, sweep, &mut site.shell(SPOOLER));

    compare("sweep of 10,000 / 1,000", "11", 3, &mut ours(&site, "", 10_000), sweep);
    for items in [1000, 10_000] {
        let peak = ours(&site, "/usr/bin/time -f %M", items).run().succeeds().stderr;
        let megabytes = peak.trim().parse::<f64>().unwrap() * 1024.0 / 1e6;
        println!("{:<46} {megabytes:.1} MB at the largest's peak", format!("sweep of {items}"));
    }
}

/// `srun --exact` for each item, with as many at once as the job has CPUs. Starting them all at
/// once would be slower still: Slurm has a step that cannot start wait before it asks again.
const SRUN_LOOP: &str = "seq $ITEMS | xargs -P $(($SLURM_JOB_NUM_NODES * $SLURM_CPUS_ON_NODE)) -I{} \
    srun -Q --exact -N1 -n1 -c1 /usr/bin/true {}";

/// In a guest with two Slurm nodes.
pub fn submit_to_two_nodes(items: &str) {
    let site = Site::new();
    site.install_programs();
    let script = format!("{} in-two-node-job {items}", crate::ourselves());
    let mut job = site.command("sbatch");
    job.env_remove("STEPRUN_CONFIG");
    let outcome = job.args(["--wait", "-N2", "-c4", "-o", "job", "--wrap", &script]).run();
    print!("{}", site.read("job"));
    outcome.succeeds();
}

/// In the script of that job.
pub fn against_a_loop_of_srun(items: &str) {
    let shell = |script: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).env("ITEMS", items);
        shell
    };
    let sweep =
        "rm -f log; exec bin/steprun -Q -n1 -c1 --joblog=log --array=1-$ITEMS /usr/bin/true {}";
    let what = &format!("sweep of {items} on two nodes / srun --exact");
    compare(what, "0.2", 3, &mut shell(sweep), &mut shell(SRUN_LOOP));

    let mut items_by_node = BTreeMap::<String, usize>::new();
    for line in std::fs::read_to_string("log").unwrap().lines() {
        let line: serde_json::Value = serde_json::from_str(line).unwrap();
        *items_by_node.entry(line["node"].as_str().unwrap().into()).or_default() += 1;
    }
    println!("{:<46} {items_by_node:?}", "the last sweep's items on each node");
    assert_eq!(items_by_node.len(), 2, "the sweep did not use both nodes");
}
