//! Tests of problems that Slurm's users have reported, and that take a node with SMT and many CPUs.

use steprun_plan::units::CpuSet;
use support::cgroups::guest_site;
use support::running::Running;
use support::{Run, Site};

/// Starts a step whose task prints the widest CPU affinity that it can get, and then waits.
fn start(site: &Site, flags: &str) -> Running {
    Running::start(&mut site.script(&format!("--immediate {flags}"), "sh widest; cat"))
}

/// Returns the CPUs that a step from [`start`] has printed.
fn cpus(step: &Running) -> CpuSet {
    step.first_line.parse().unwrap()
}

fn is_one_core(cpus: &CpuSet) -> bool {
    let first = cpus.first().unwrap();
    let siblings = format!("/sys/devices/system/cpu/cpu{first}/topology/thread_siblings_list");
    cpus.len() == 2 && std::fs::read_to_string(siblings).unwrap().trim() == cpus.to_string()
}

/// Fills the node with `count` steps of `-c1`, and checks that one more would have to wait. Returns
/// the CPUs of each step.
fn fill(site: &Site, count: usize) -> Vec<CpuSet> {
    let steps: Vec<Running> = (0..count).map(|_| start(site, "-c1")).collect();
    site.steprun("--immediate -c1 echo started").run().is_refused(&["held by"]);
    let each: Vec<CpuSet> = steps.iter().map(cpus).collect();
    assert_eq!(each.iter().collect::<CpuSet>().to_string(), "0-15");
    each
}

#[test]
#[ignore = "needs the guest"]
fn by_cores_eight_one_cpu_steps_run_at_once() {
    let site = guest_site().set("cpu.unit", "'core'");
    assert!(is_one_core(&cpus(&start(&site, "-c2"))));
    assert!(fill(&site, 8).iter().all(is_one_core));
    site.steprun("-v -c1 true").run().succeeds().says(&["round"]);
}

#[test]
#[ignore = "needs the guest"]
fn by_threads_sixteen_one_cpu_steps_run_at_once() {
    let site = guest_site().set("cpu.unit", "'thread'");
    assert!(is_one_core(&cpus(&start(&site, "-c2"))));
    assert!(fill(&site, 16).iter().all(|cpus| cpus.len() == 1));
}

#[test]
#[ignore = "needs the guest"]
fn a_step_opens_only_gpus_of_the_type_that_it_asked_for() {
    let types = ["gtx1080ti", "gtx1080ti", "titanv", "titanv", "titanv", "v100", "gp100", "gp100"];
    let site = types.iter().enumerate().fold(guest_site(), |site, (index, kind)| {
        site.with_gpu(&format!("file = '/dev/gpu{index}'\ntype = '{kind}'"))
    });
    let opened = site.script("--gres=gpu:titanv:2", "sh opens /dev/gpu[0-7]").run();
    opened.prints(&["EPERM EPERM open open EPERM EPERM EPERM EPERM"]);
    site.steprun("--gres=gpu:v100:2 echo started").run().is_refused(&["v100", "titanv", "gp100"]);
}

/// The amounts of memory in this test are small enough for the guest, which has 2 GiB.
#[test]
#[ignore = "needs a guest with 32 CPUs"]
fn cpu_work_leaves_each_gpu_a_cpu_and_memory() {
    let near = ["0-15", "0-15", "16-31", "16-31"];
    let site = near.iter().enumerate().fold(guest_site(), |site, (index, cpus)| {
        site.with_gpu(&format!("file = '/dev/gpu{index}'\ncpus = '{cpus}'"))
    });
    let site = site.set("cpu.reserve_per_gpu", "1").set("memory.reserve_per_gpu", "'100M'");
    site.steprun("--gres=none -c29 echo started").run().is_refused(&["reserve"]);
    site.steprun("--gres=none --mem=1700M echo started").run().is_refused(&["reserve"]);

    let cpu_work = start(&site, "--gres=none -c28 --mem=1400M");
    assert_eq!(cpus(&cpu_work).len(), 28);
    let gpu_work = near.map(|_| start(&site, "--gres=gpu:1 -c1 --mem=100M"));
    let mut taken = cpus(&cpu_work);
    for (step, near) in gpu_work.iter().zip(near) {
        let own = cpus(step);
        assert!(own.len() == 1 && own.is_subset(&near.parse().unwrap()), "{own} for {near}");
        taken |= &own;
    }
    assert_eq!(taken.len(), 32);
}
