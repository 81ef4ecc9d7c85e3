//! Times a sweep (one steprun command that runs many steps) of trivial commands on four GPUs,
//! against other programs that run four commands at once.

use std::collections::BTreeMap;
use std::process::Command;

use support::{Run, Site, project};

use crate::compare::{compare, print_ratio, seconds};

const XARGS: &str = "seq 1000 | xargs -P4 -n1 /usr/bin/true";
const GNU_PARALLEL: &str =
    "seq 1000 | HOME=$PWD parallel --will-cite -j4 --joblog theirs /usr/bin/true";
const TASK_SPOOLER: &str = "export TS_SOCKET=$PWD/socket; tsp -S 4
    for item in $(seq 1000); do tsp -n /usr/bin/true $item; done; tsp -w; tsp -K";

/// Installs steprun's programs in the test directory `site`, and gives them a state directory in
/// memory, as `/run/steprun` is. The state directory is removed when the returned `TempDir` is
/// dropped.
fn installed(site: Site) -> (Site, tempfile::TempDir) {
    let ledger = tempfile::tempdir_in("/dev/shm").unwrap();
    site.install_programs();
    (site.set("state_dir", &format!("{:?}", ledger.path())), ledger)
}

/// Returns a steprun command that runs a sweep of `items` steps, each of which takes a GPU.
/// `wrapper` is a command to run it under.
fn our_sweep(site: &Site, wrapper: &str, items: usize) -> Command {
    let flags = format!("-Q --gres=gpu:1 --joblog=log --array=1-{items}");
    site.shell(&format!("rm -f log; exec {wrapper} bin/steprun {flags} /usr/bin/true {{}}"))
}

pub fn against_other_queues() {
    let (site, _ledger) = installed(Site::new().with_gpus(4));
    let sweep = &mut our_sweep(&site, "", 1000);
    compare("sweep of 1,000 / xargs -P4", "1.8", 7, sweep, &mut site.shell(XARGS));
    compare("sweep of 1,000 / task-spooler", "0.7", 11, sweep, &mut site.shell(TASK_SPOOLER));
    against_hyperqueue(&site, sweep);
    compare("sweep of 1,000 / GNU parallel", "0.5", 3, sweep, &mut site.shell(GNU_PARALLEL));
}

pub fn confined_and_larger() {
    let (confined_site, _ledger) = installed(Site::confined().with_device_files(4));
    let confined = &mut our_sweep(&confined_site, "", 1000);
    compare(
        "confined sweep of 1,000 / xargs -P4",
        "-",
        3,
        confined,
        &mut confined_site.shell(XARGS),
    );

    let (site, _ledger) = installed(Site::new().with_gpus(4));
    let larger = &mut our_sweep(&site, "", 10_000);
    compare("sweep of 10,000 / 1,000", "11", 3, larger, &mut our_sweep(&site, "", 1000));
    for items in [1000, 10_000] {
        let kibibytes = our_sweep(&site, "/usr/bin/time -f %M", items).run().succeeds().stderr;
        let megabytes = kibibytes.trim().parse::<f64>().unwrap() * 1024.0 / 1e6;
        println!("{:<46} {megabytes:.1} MB at the largest's peak", format!("sweep of {items}"));
    }
}

/// Compares a steprun sweep with the same work under HyperQueue. HyperQueue's script reports its
/// own time, which leaves out the start of its server. That server listens on every address, so it
/// gets a network namespace with only a loopback interface.
fn against_hyperqueue(site: &Site, sweep: &mut Command) {
    let python = format!("{}/.cache/steprun/hyperqueue/bin/python", std::env::var("HOME").unwrap());
    let mut hyperqueue = site.command("unshare");
    hyperqueue.args(["--net", "sh", "-c", r#"ip link set lo up && exec "$0" "$1" 1000"#, &python]);
    hyperqueue.arg(project("benches/launch/hyperqueue_sweep.py"));
    let mut ratios = Vec::new();
    let mut times = String::new();
    for _ in 0..3 {
        let ours = seconds(sweep);
        // The script that runs the work under HyperQueue prints its time on the last line, after a
        // table that HyperQueue's server prints about itself.
        let printed = hyperqueue.run().succeeds().stdout;
        let theirs: f64 = printed.lines().last().unwrap().parse().unwrap();
        ratios.push(ours / theirs);
        times = format!("last round {:.2} ms / {:.2} ms", ours * 1e3, theirs * 1e3);
    }
    print_ratio("sweep of 1,000 / HyperQueue", "0.5", ratios.into_iter(), &times);
}

/// A shell loop that runs `srun --exact` `$ITEMS` times, with as many at once as the job has CPUs.
/// Starting them all at once would be slower still: Slurm has a step that cannot start wait before
/// it asks again.
const SRUN_LOOP: &str = "seq $ITEMS | xargs -P $(($SLURM_JOB_NUM_NODES * $SLURM_CPUS_ON_NODE)) -I{} \
    srun -Q --exact -N1 -n1 -c1 /usr/bin/true {}";

/// Submits a job that runs [`against_a_loop_of_srun`]. This runs in a virtual machine with two
/// Slurm nodes.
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

/// Times `items` short steps run as one steprun sweep against a loop of `srun`, from the script of
/// a Slurm job that has two nodes.
pub fn against_a_loop_of_srun(items: &str) {
    let sweep =
        "rm -f log; exec bin/steprun -Q -n1 -c1 --joblog=log --array=1-$ITEMS /usr/bin/true {}";
    let what = &format!("sweep of {items} on two nodes / srun --exact");
    compare(what, "0.2", 3, &mut shell(sweep, items), &mut shell(SRUN_LOOP, items));

    let mut items_by_node = BTreeMap::<String, usize>::new();
    for line in std::fs::read_to_string("log").unwrap().lines() {
        let line: serde_json::Value = serde_json::from_str(line).unwrap();
        *items_by_node.entry(line["node"].as_str().unwrap().into()).or_default() += 1;
    }
    println!("{:<46} {items_by_node:?}", "the last sweep's items on each node");
    assert_eq!(items_by_node.len(), 2, "the sweep did not use both nodes");
}

/// Returns a shell that runs `script`, with the number of steps to launch in `$ITEMS`.
fn shell(script: &str, items: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).env("ITEMS", items);
    shell
}
