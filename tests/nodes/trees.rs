//! Tests of discovering a node, on made-up copies of /sys and /proc.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use serde_json::{Value, json};
use support::{NOBODY, Outcome, Run, is_root};

use crate::column;
use crate::machine::{CPUS, KFD, Machine, NUMA, information_of};

fn files(node: &Value) -> Value {
    column(node, "devices").as_array().unwrap().iter().map(|it| it[0]["file"].clone()).collect()
}

#[test]
fn more_than_1024_cpus_are_found_from_one_file_for_each_core() {
    let machine = Machine::new(2, 130, 4);
    // The test removes the sysfs directories of the CPUs that steprun should not need to read, so
    // that reading one would fail.
    (260..1040).for_each(|cpu| machine.remove(&format!("{CPUS}/cpu{cpu}")));
    for cpu in (1..260).filter(|&cpu| cpu != 130) {
        machine.remove(&format!("{CPUS}/cpu{cpu}/cache"));
        machine.remove(&format!("{CPUS}/cpu{cpu}/topology/core_siblings_list"));
    }
    let node = machine.recorded().json();
    assert_eq!(node["cores"].as_array().unwrap().len(), 260);
    assert_eq!(node["cores"][259], "259,519,779,1039");
    assert_eq!(node["l3"][1], "130-259,390-519,650-779,910-1039");
}

#[test]
fn offline_cpus_memory_only_nodes_and_cores_without_l3_are_left_out() {
    let machine = Machine::new(2, 2, 2);
    machine.write(&format!("{CPUS}/online"), "1-6");
    machine.write(&format!("{NUMA}/online"), "0-2");
    fs::rename(machine.path(&format!("{NUMA}/node1")), machine.path(&format!("{NUMA}/node2")))
        .unwrap();
    machine.write(&format!("{NUMA}/node1/cpulist"), "");
    [2, 3, 6].iter().for_each(|cpu| machine.remove(&format!("{CPUS}/cpu{cpu}/cache/index3")));
    machine.nvidia(1, 0, "GPU-a", "0-7");
    let node = machine.recorded().json();
    assert_eq!(node["cores"], json!(["1,5", "2,6", "3", "4"]));
    assert_eq!(node["l3"], json!(["1,4-5"]));
    assert_eq!(node["numa"], json!([{"id": 0, "cpus": "1,4-5"}, {"id": 2, "cpus": "2-3,6"}]));
    assert_eq!(column(&node, "cpus"), json!(["1-6"]));
}

#[test]
fn nvidia_gpus_are_in_pci_order_whatever_their_minors() {
    let machine = Machine::new(2, 2, 1);
    machine.nvidia(0x8a, 0, "GPU-c", "2-3");
    machine.nvidia(0x1b, 2, "GPU-????????-????-????-????-????????????", "0-1");
    machine.nvidia(0x3d, 1, "GPU-b", "0-1");
    machine.write(&information_of(0x3d), "Model: x\nDevice Minor: \t 1\nGPU Excluded:\t Yes");
    let outcome = machine.recorded();
    assert_eq!(outcome.stderr, "");
    let node = outcome.json();
    assert_eq!(files(&node), json!(["/dev/nvidia2", "/dev/nvidia0"]));
    assert_eq!(
        node["gpus"][0]["devices"][0],
        json!({"file": "/dev/nvidia2", "major": 195, "minor": 2})
    );
    assert_eq!(column(&node, "uuid"), json!([null, "GPU-c"]));
    assert_eq!(column(&node, "cpus"), json!(["0-1", "2-3"]));
    assert_eq!(column(&node, "type"), json!(["a100", "a100"]));
}

#[test]
fn amd_gpus_keep_kfds_order_beside_their_pci_order() {
    let machine = Machine::new(1, 2, 1);
    machine.amd(1, 0xc6, 128, "1");
    let named = machine.amd(2, 0xc1, 129, "0");
    machine.amd(3, 0xc9, 130, "0");
    machine.write(&format!("{named}/product_name"), "AMD Instinct MI250X");
    for (from, link, to, kind, weight) in
        [(1, 0, 0, 11, 15), (1, 1, 2, 11, 15), (1, 2, 3, 11, 30), (2, 0, 3, 2, 15)]
    {
        let properties = format!("type {kind}\nnode_from {from}\nnode_to {to}\nweight {weight}");
        machine.write(&format!("{KFD}/{from}/io_links/{link}/properties"), &properties);
    }
    let node = machine.recorded().json();
    assert_eq!(
        files(&node),
        json!(["/dev/dri/renderD129", "/dev/dri/renderD128", "/dev/dri/renderD130"])
    );
    assert_eq!(column(&node, "order"), json!([2, 1, 3]));
    assert_eq!(column(&node, "type"), json!(["mi250x", "gfx90a", "gfx90a"]));
    assert_eq!(column(&node, "links"), json!([[1], [0], null]));
    assert_eq!(node["gpus"][0]["uuid"], "GPU-00000000000000c1");
}

/// Has steprun discover the machine while the given topology nodes of AMD's KFD driver cannot be
/// read. File modes stand in for a device cgroup's denial, so the reader must not be root.
fn with_kfd_denying(machine: &Machine, nodes: &[u32]) -> Outcome {
    for node in nodes {
        let path = machine.path(&format!("{KFD}/{node}/properties"));
        fs::set_permissions(path, Permissions::from_mode(0o000)).unwrap();
    }
    let mut command = machine.site.command(machine.site.install_programs().join("stepctl"));
    if is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.args(["node", "--json", "--topology", "root"]).run()
}

#[test]
fn amd_gpus_that_the_cgroup_denies_keep_their_node_indices() {
    let machine = Machine::new(1, 2, 1);
    for (number, bus) in [(1, 0xc9), (2, 0xc6), (3, 0xc1)] {
        machine.amd(number, bus, 127 + number, "0");
    }
    let whole = machine.recorded().json();
    let node = with_kfd_denying(&machine, &[1, 3]).json();
    assert_eq!((column(&node, "pci"), files(&node)), (column(&whole, "pci"), files(&whole)));
    assert_eq!(column(&node, "denied"), json!([true, null, true]));
}

#[test]
fn each_partition_of_an_amd_card_is_a_gpu_even_when_others_are_denied() {
    let machine = Machine::new(1, 2, 1);
    for (first, bus, render) in [(1, 0x26, 128), (3, 0x05, 136)] {
        machine.amd(first, bus, render, "0");
        machine.kfd(first + 1, bus, 1, 0x7408, render + 1);
    }
    let whole = machine.recorded().json();
    assert_eq!(
        column(&whole, "pci"),
        json!(["0000:05:00.0", "0000:05:00.0", "0000:26:00.0", "0000:26:00.0"])
    );
    assert_eq!(files(&whole)[3], "/dev/dri/renderD129");
    assert_eq!(column(&whole, "uuid"), json!([null, null, null, null]), "a shared id names none");
    let node = with_kfd_denying(&machine, &[1, 3, 4]).json();
    assert_eq!(
        (column(&node, "pci"), column(&node, "part")),
        (column(&whole, "pci"), column(&whole, "part"))
    );
    assert_eq!(column(&node, "denied"), json!([true, true, true, null]));
    machine.amd(5, 0x45, 144, "0");
    with_kfd_denying(&machine, &[]).is_refused(&["5 GPUs on 3 cards"]);
}

#[test]
fn intel_cards_with_several_tiles_give_a_gpu_for_each() {
    let machine = Machine::new(1, 2, 1);
    let i915 = machine.drm(0x18, "8086:0bd6", "i915", 128, "0");
    let xe = machine.drm(0x42, "8086:0bd6", "xe", 129, "1");
    let small = machine.drm(0x6c, "8086:56c0", "i915", 130, "1");
    machine.write(&format!("{small}/drm/card2/gt/gt0/id"), "");
    for tile in 0..2 {
        machine.write(&format!("{i915}/drm/card0/gt/gt{tile}/id"), "");
        machine.write(&format!("{xe}/tile{tile}/gt{tile}/id"), "");
    }
    let node = machine.recorded().json();
    assert_eq!(
        column(&node, "part"),
        json!([{"tile": 0}, {"tile": 1}, {"tile": 0}, {"tile": 1}, null])
    );
    assert_eq!(
        column(&node, "type"),
        json!(["max1550", "max1550", "max1550", "max1550", "flex170"])
    );
    assert_eq!(column(&node, "cpus"), json!(["0", "0", "1", "1", "1"]));
}

#[test]
fn display_adapters_bmcs_and_integrated_graphics_are_not_gpus() {
    let machine = Machine::new(1, 2, 1);
    machine.pci(1, 0x0300, "1a03:2000", "ast", "0");
    machine.pci(2, 0x0300, "1002:515e", "radeon", "0");
    machine.pci(3, 0x0680, "10de:1af1", "", "0");
    machine.pci(4, 0x0302, "10de:20b0", "vfio-pci", "0");
    machine.drm(5, "1002:164e", "amdgpu", 128, "0");
    machine.kfd(1, 5, 0, 0x164e, 128);
    let uevent = "DRIVER=i915\nPCI_ID=8086:46A6\nPCI_SLOT_NAME=0000:00:02.0";
    machine.write("sys/class/drm/renderD129/device/uevent", uevent);
    let outcome = machine.recorded();
    assert_eq!(outcome.stderr, "");
    let node = outcome.json();
    assert_eq!(node["gpus"], json!([]));
    assert_eq!(node["unlisted"][0]["pci"], "0000:05:00.0", "ROCm counts it all the same");
}

#[test]
fn gpus_without_their_driver_are_never_a_silent_zero() {
    let machine = Machine::new(1, 2, 1);
    machine.pci(1, 0x0302, "10de:20b0", "", "0");
    machine.pci(2, 0x0302, "10de:20b0", "", "0");
    machine.pci(3, 0x0300, "10de:2204", "nouveau", "0");
    machine.pci(4, 0x1200, "1002:74a1", "", "0");
    machine.pci(5, 0x0380, "8086:0bd5", "", "0");
    let warnings = [
        "2 NVIDIA GPUs (0000:01:00.0, ...) cannot be used: no driver is loaded",
        "1 NVIDIA GPU (0000:03:00.0) cannot be used: the nouveau driver",
        "1 AMD GPU",
        "1 Intel GPU",
    ];
    machine.recorded().succeeds().says(&warnings);
    machine.remove("proc/bus");
    machine.recorded().succeeds().says(&warnings);
}
