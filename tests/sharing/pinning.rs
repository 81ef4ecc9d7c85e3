//! Tests that steps which do not reserve their CPUs are still pinned to different CPUs, as long as
//! any CPUs are unused.

use steprun_discover::machine::Machine;
use steprun_plan::units::CpuSet;
use support::Site;

use crate::background::{Step, finish_all};

/// Starts one step for each element of `jobs`, which lists environment variables, all at once. Asserts that
/// the steps have no CPU in common, and returns each step's GPUs and CPUs.
fn side_by_side(site: &Site, flags: &str, jobs: &[String]) -> Vec<(String, CpuSet)> {
    let mut steps = Vec::new();
    for (number, variables) in jobs.iter().enumerate() {
        let mut steprun = site.steprun(flags);
        steprun.envs(variables.split(' ').filter_map(|pair| pair.split_once('=')));
        steps.push(Step::spawn(site, &format!("step{number}"), steprun));
    }
    let steps: Vec<Step> = steps.into_iter().map(Step::started).collect();
    let given: Vec<(String, CpuSet)> =
        steps.iter().map(|it| (it.gpus(), it.cpus().parse().unwrap())).collect();
    finish_all(steps);
    let together: CpuSet = given.iter().map(|(_, cpus)| cpus).collect();
    assert_eq!(
        together.len(),
        given.iter().map(|(_, cpus)| cpus.len()).sum::<usize>(),
        "{given:?}"
    );
    given
}

/// Returns how many whole cores the test may use, but at most 4.
fn cores() -> usize {
    let node = Machine::discover(Some(&[])).unwrap();
    let ours = steprun_discover::job::affinity().unwrap();
    node.cores.iter().filter(|core| core.is_subset(&ours)).count().clamp(1, 4)
}

#[test]
fn steps_that_are_bound_to_a_core_each_get_another() {
    let site = Site::new().with_gpus(4);
    side_by_side(&site, "--gres=gpu:1 --cpu-bind=cores", &vec![String::new(); cores()]);
}

#[test]
fn jobs_that_have_only_a_count_of_cpus_are_kept_apart() {
    let cpus = steprun_discover::job::affinity().unwrap().len();
    // These job ids are multiples of the number of CPUs, so a choice by job id alone would give every job
    // the same CPU.
    let jobs: Vec<_> = (0..cores())
        .map(|number| format!("SLURM_JOB_ID={} SLURM_CPUS_ON_NODE=1", (number + 1) * cpus))
        .collect();
    side_by_side(&Site::new(), "", &jobs);
}

fn spawn_in_a_job_of_one_cpu<'a>(site: &'a Site, name: &str) -> Step<'a> {
    let mut steprun = site.steprun("");
    steprun.envs([("SLURM_JOB_ID", "7"), ("SLURM_CPUS_ON_NODE", "1")]);
    Step::spawn(site, name, steprun)
}

#[test]
fn the_steps_of_such_a_job_stay_within_its_count_together() {
    let site = Site::new().set("cpu.unit", "'thread'");
    let steps =
        ["a", "b", "c"].map(|name| spawn_in_a_job_of_one_cpu(&site, name)).map(Step::started);
    assert_eq!(steps.each_ref().map(Step::cpus), [(); 3].map(|()| steps[0].cpus()));
    finish_all(steps);
}

#[test]
#[ignore = "needs the guest"]
fn steps_that_have_their_cpu_count_from_the_job_each_get_cpus_beside_their_gpu() {
    let near = ["0-3", "0-3", "8-11", "8-11"];
    let site = near.iter().enumerate().fold(Site::new(), |site, (gpu, cpus)| {
        site.with_gpu(&format!("file = '/dev/gpu{gpu}'\ncpus = '{cpus}'"))
    });
    nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &{
        let mut cpus = nix::sched::CpuSet::new();
        (0..4).chain(8..12).for_each(|cpu| cpus.set(cpu).unwrap());
        cpus
    })
    .unwrap();
    let job = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_CPUS_PER_TASK=2 SLURM_CPUS_ON_NODE=8 SLURM_JOB_GPUS=0,1,2,3";
    for (gpu, cpus) in side_by_side(&site, "--gres=gpu:1", &vec![job.into(); 4]) {
        let beside: CpuSet = near[gpu.parse::<usize>().unwrap()].parse().unwrap();
        assert!(cpus.len() == 2 && cpus.is_subset(&beside), "GPU {gpu}, CPUs {cpus}");
    }
}
