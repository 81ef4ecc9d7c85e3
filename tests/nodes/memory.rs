//! Tests of NUMA nodes that hold a GPU's memory, as on Grace Hopper.

use support::{Outcome, Run};

use crate::machine::{Machine, NUMA};

fn plan(machine: &Machine, flags: &str) -> Outcome {
    machine.site.steprun(&format!("--topology root {flags}")).run()
}

#[test]
fn a_gpus_numa_node_can_be_bound_to_and_is_not_host_memory() {
    let machine = Machine::new(1, 2, 1);
    machine.nvidia(1, 0, "GPU-a", "0-1");
    machine.write("proc/meminfo", &format!("MemTotal:  {} kB", 216 << 20));
    machine.write(&format!("{NUMA}/online"), "0-2");
    for (id, kibibytes) in [(1, 96 << 20), (2, 0)] {
        machine.write(&format!("{NUMA}/node{id}/cpulist"), "");
        machine.write(
            &format!("{NUMA}/node{id}/meminfo"),
            &format!("Node {id} MemTotal:  {kibibytes} kB"),
        );
    }
    assert_eq!(machine.recorded().json()["memory"], "216G", "CXL memory is the host's");
    machine.write("proc/driver/nvidia/gpus/0000:01:00.0/numa_status", "Node: 1\nStatus: online");
    assert_eq!(machine.recorded().json()["memory"], "120G");

    plan(&machine, "--mem-bind=map_mem:1").succeeds();
    plan(&machine, "--mem-bind=map_mem:3").is_refused(&["not on this node"]);
    plan(&machine, "--mem=200G").is_refused(&["120G"]);
}
