//! A sweep of trivial items on four GPUs, against other queues that run four at once.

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
