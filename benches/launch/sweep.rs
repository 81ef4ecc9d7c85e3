//! A sweep of trivial items on four GPUs, against other queues that run four at once.

use std::process::Command;

use crate::compare::compare;
use crate::support::{Run, Site};

const PARALLEL: &str = "seq 1000 | parallel --will-cite -j4 --joblog theirs /usr/bin/true";
const SPOOLER: &str = "export TS_SOCKET=$PWD/socket; tsp -S 4
    for item in $(seq 1000); do tsp -n /usr/bin/true $item; done; tsp -w; tsp -K";
const HYPERQUEUE: &str =
    "hq job submit --wait --array=1-1000 --stdout=none --stderr=none /usr/bin/true 2>&1";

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
    against_hyperqueue(&site, sweep);

    compare("sweep of 10,000 / 1,000", "11", 3, &mut ours(&site, "", 10_000), sweep);
    for items in [1000, 10_000] {
        let peak = ours(&site, "/usr/bin/time -f %M", items).run().succeeds().stderr;
        let megabytes = peak.trim().parse::<f64>().unwrap() * 1024.0 / 1e6;
        println!("{:<46} {megabytes:.1} MB at the largest's peak", format!("sweep of {items}"));
    }
}

/// Its server and worker are running before the timing begins.
fn against_hyperqueue(site: &Site, sweep: &mut Command) {
    if Command::new("hq").arg("--version").output().is_err() {
        return println!("skipped: HyperQueue (no hq on PATH; conda-forge has it)");
    }
    let hq = |script: &str| {
        let mut shell = site.shell(script);
        shell.env("HQ_SERVER_DIR", site.path("hq")).env("PATH", std::env::var_os("PATH").unwrap());
        shell
    };
    hq("hq server start --host=localhost >/dev/null 2>&1 & hq server wait
        hq worker start --cpus=4 >/dev/null 2>&1 & hq worker wait 1")
    .run()
    .succeeds();
    compare("sweep of 1,000 / HyperQueue", "-", 3, sweep, &mut hq(HYPERQUEUE));
    hq("hq server stop").run().succeeds();
}
