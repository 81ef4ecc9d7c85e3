//! Tests of a lab's shared machine: GPU processes outside steprun, steps that take part of a GPU,
//! sweeps and detached steps.

extern crate support;

mod chains;
mod detached;
mod display;
mod driver_process;
mod free_gpus;
mod grids;
mod history;
mod inheriting;
mod joblog;
mod outsiders;
mod parts;
mod placeholders;
mod slips;
mod sweeps;
mod walk;

use support::{Outcome, Run, Site, StandInDriver};

/// Shell functions for the scripts of `on_gpus`. `use GPU GIB` makes the calling shell count as
/// computing on that GPU. `occupy GPU MIB KIND` starts another process on it, of a kind that
/// `tests/support/driver.c` lists.
const FUNCTIONS: &str = r#"
    as() { uid=$1; shift; setpriv --reuid $uid --regid $uid --clear-groups "$@"; }
    ada() { as 7001 "$@"; }
    bob() { as 7002 "$@"; }
    use() { echo $(($2 << 30)) >/dev/shm/use$1.$$; }
    occupy() { sleep 600 >&- 2>&- & echo $(($2 << 20)) $3 >/dev/shm/use$1.$!; }
    until_true() {
        for _ in $(seq 6000); do ! eval "$1" || return 0; sleep 0.02; done
        echo "never true: $1" >&2; exit 1
    }
    until_exists() { until_true "[ -e $1 ]"; }
    until_waiting() { until_true "[ \$(stepctl steps | grep -c waiting) = $1 ]"; }
"#;

/// Runs `script` as root, on a stand-in for NVIDIA's driver whose GPUs have 16G each. In the
/// script, `./task NAME [GIB]` computes on its GPU, writes that GPU's index to the file NAME, and
/// stays until the file NAME.end exists. Call this only inside `isolated`.
fn on_gpus(gpus: usize, script: &str) -> Outcome {
    on_driver(&StandInDriver { gpus, fault: "", real_devices: true }, script)
}

/// Like `on_gpus`, for a script that has one user and no device filter, and so needs no root.
fn on_plain_gpus(gpus: usize, script: &str) -> Outcome {
    on_driver(&StandInDriver { gpus, fault: "", real_devices: false }, script)
}

fn on_driver(driver: &StandInDriver<'_>, script: &str) -> Outcome {
    let site = Site::new().discovering_gpus();
    site.install_programs();
    site.write("functions", FUNCTIONS);
    let task =
        "use $STEPRUN_GPUS ${2:-1}; echo $STEPRUN_GPUS >$1.new; mv $1.new $1; until_exists $1.end";
    site.write("task", format!("#!/bin/sh\n. ./functions; {task}"));
    // The GPU driver gets a long timeout, so that a busy test host does not make steprun take a GPU
    // for hung.
    let set_up = "export STEPRUN_DRIVER_TIMEOUT=120
        install -d -m 1777 state; chmod 755 task; PATH=$PWD/bin:$PATH; . ./functions";
    driver.shell(&site, &format!("{set_up}\n{script}")).run()
}

/// Asserts that the program succeeded, and returns its lines of output in their order.
#[track_caller]
fn lines(outcome: Outcome) -> Vec<String> {
    outcome.succeeds().stdout.lines().map(Into::into).collect()
}
