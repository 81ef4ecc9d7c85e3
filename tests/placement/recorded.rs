//! Tests of placing tasks on real supercomputers' nodes, which are read from hwloc XML files that
//! were recorded on those nodes.

use steprun_plan::units::CpuSet;
use support::shared;

use crate::job::Job;

#[test]
#[ignore = "needs ../shared"]
fn one_task_for_each_gpu_gets_an_equal_share_as_near_as_can_be() {
    let names = [
        "coral-lassen",
        "cts1-pascal",
        "eas-tioga",
        "epyc-corona",
        "g4dnmetal",
        "power8gpudistances",
    ];
    for name in names {
        let path = shared(&format!("topologies/hwloc-xml/{name}.xml"));
        let node = steprun_discover::machine::Machine::load(&path).unwrap();
        let job = Job::at(path);
        let flags = format!("-n{} --gpus-per-task=1", node.gpus.len());
        let cpus: Vec<CpuSet> =
            job.cpus(&flags).split(" / ").map(|cpus| cpus.parse().unwrap()).collect();
        let mut gpus: Vec<usize> =
            job.gpus(&flags).split(" / ").map(|gpu| gpu.parse().unwrap()).collect();

        assert_eq!(cpus.iter().collect::<CpuSet>(), node.cpus(), "{name}");
        assert!(cpus.iter().all(|share| share.len() * gpus.len() == node.cpus().len()), "{name}");
        assert!(cpus.is_sorted_by_key(CpuSet::first), "{name}");
        // On the recorded supercomputers' nodes, the best placement gives each CPU that is near any
        // GPU to a task whose GPU is near that CPU.
        let near = cpus.iter().zip(&gpus).map(|(cpus, &gpu)| (cpus & &node.gpus[gpu].cpus).len());
        let near_any: CpuSet = node.gpus.iter().map(|gpu| &gpu.cpus).collect();
        assert_eq!(near.sum::<usize>(), near_any.len(), "{name}");
        gpus.sort_unstable();
        assert!(gpus.into_iter().eq(0..node.gpus.len()), "{name}");
    }
}

#[test]
#[ignore = "needs ../shared"]
fn rank_zero_has_the_first_cores_and_the_gpu_beside_them() {
    let plan = Job::at(shared("topologies/hwloc-xml/eas-tioga.xml")).plan("-n8 --gpus-per-task=1");
    assert_eq!(plan["tasks"][0]["cpus"], "0-7,64-71");
    assert_eq!(plan["tasks"][0]["gpus"], serde_json::json!([4]));
}

#[test]
#[ignore = "needs ../shared"]
fn cpus_near_no_gpu_go_to_the_task_beside_them() {
    let job = Job::at(shared("topologies/hwloc-xml/epyc-corona.xml"));
    assert_eq!(
        job.cpus("-n4 --gpus-per-task=1"),
        "0-11,48-59 / 12-23,60-71 / 24-35,72-83 / 36-47,84-95"
    );
}
