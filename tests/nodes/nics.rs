//! Tests of finding a node's network cards, and of binding tasks to them with `--nic-bind`.

use support::{Run, Site, project};

use crate::machine::Machine;

/// Returns the value that each task of a step with these flags gets in `variable`.
fn named(site: &Site, flags: &str, variable: &str) -> Vec<String> {
    let plan = site.steprun(&format!("--json {flags}")).run().json();
    let tasks = plan["tasks"].as_array().unwrap();
    tasks.iter().map(|task| task["env"][variable].as_str().unwrap_or("-").into()).collect()
}

#[test]
fn a_task_gets_all_the_cards_that_are_up_and_nearest_to_its_gpu() {
    let machine = Machine::new(2, 2, 1);
    let site = Site::new();
    for (bus, cpus) in [(1, "0-1"), (2, "0-1"), (3, "2-3")] {
        machine.nvidia(bus, u32::from(bus), &format!("GPU-{bus}"), cpus);
    }
    let mut script = format!("cd {:?}/sys; mkdir -p class/infiniband", machine.path(""));
    let switch = "devices/pci0000:80/0000:80:01.0";
    let gpu = "bus/pci/devices/0000:02:00.0";
    script += &format!(
        "; mkdir -p {switch}; mv {gpu} {switch}; ln -s ../../../{switch}/0000:02:00.0 {gpu}"
    );
    for (name, place, cpus, state) in [
        ("mlx5_0", "devices/pci0000:70/0000:71:00.0", "0-1", "4: ACTIVE"),
        ("mlx5_1", &format!("{switch}/0000:81:00.0"), "0-1", "4: ACTIVE"),
        ("mlx5_2", &format!("{switch}/0000:81:00.1"), "0-1", "1: DOWN"),
        ("mlx5_3", "devices/pci0000:90/0000:91:00.0", "2-3", "4: ACTIVE"),
    ] {
        script += &format!(
            "; mkdir -p {place}/infiniband/{name}/ports/1; echo {cpus} >{place}/local_cpulist
             echo {state} >{place}/infiniband/{name}/ports/1/state
             ln -s ../../{place}/infiniband/{name} class/infiniband; ln -s ../../../{place} bus/pci/devices"
        );
    }
    site.shell(&format!("set -e; {script}")).run().succeeds();
    let step = format!("--topology {} -n3 --gpus-per-task=1", machine.path("").display());
    for flag in ["--nic-bind=closest", "--tres-bind=gres/nic:closest", "--accel-bind=n"] {
        let cards = named(&site, &format!("{step} {flag}"), "UCX_NET_DEVICES");
        assert_eq!(cards, ["mlx5_0:1,mlx5_1:1", "mlx5_1:1", "mlx5_3:1"]);
    }
    assert_eq!(named(&site, &step, "UCX_NET_DEVICES"), ["-"; 3]);
    assert!(site.steprun(&step).run().stdout.contains("GPU 0: mlx5_0 mlx5_1"));
}

/// Makes a machine with two GPUs, each on a socket of its own, and with these network cards. The
/// first GPU shares a PCI switch with the first card. Each card is given as its name, its link
/// layer, its speed in Gb/s and its nearest CPUs.
fn with_cards(cards: &[(&str, &str, u32, &str)]) -> Machine {
    let machine = Machine::new(2, 2, 1);
    machine.nvidia(1, 0, "GPU-1", "0-1");
    machine.nvidia(2, 1, "GPU-2", "2-3");
    let switch = "devices/pci0000:80/0000:80:01.0";
    let gpu = "bus/pci/devices/0000:01:00.0";
    let mut script = format!(
        "set -e; cd {:?}/sys; mkdir -p class/infiniband {switch}; mv {gpu} {switch}
         ln -s ../../../{switch}/0000:01:00.0 {gpu}",
        machine.path("")
    );
    for (place, (name, link_layer, gbps, cpus)) in cards.iter().enumerate() {
        let above = if place == 0 { switch } else { "devices/pci0000:90" };
        let device = format!("{above}/0000:9{place}:00.0");
        let port = format!("sys/{device}/infiniband/{name}/ports/1");
        machine.write(&format!("sys/{device}/local_cpulist"), cpus);
        machine.write(&format!("{port}/state"), "4: ACTIVE");
        machine.write(&format!("{port}/link_layer"), link_layer);
        machine.write(&format!("{port}/rate"), &format!("{gbps} Gb/sec (4X EDR)"));
        script += &format!(
            "; ln -s ../../{device}/infiniband/{name} class/infiniband; ln -s ../../../{device} bus/pci/devices"
        );
    }
    machine.site.shell(&script).run().succeeds();
    machine
}

fn named_for_two_ranks(machine: &Machine, variable: &str) -> Vec<String> {
    let node = machine.path("").display().to_string();
    let step = format!("--topology {node} -n2 --gpus-per-task=1 --nic-bind=closest");
    named(&Site::new(), &step, variable)
}

#[test]
fn all_ranks_get_cards_of_one_fabric_the_fastest() {
    let nvswitch_port = ("mlx5_0", "InfiniBand", 100, "0-1");
    // steprun chooses AWS's EFA network cards because they are the most numerous kind, even if they
    // report no more speed than the InfiniBand port that manages the NVSwitches.
    for gbps in [400, 100] {
        let machine = with_cards(&[
            nvswitch_port,
            ("rdmap1s0", "Unknown", gbps, "0-1"),
            ("rdmap2s0", "Unknown", gbps, "2-3"),
        ]);
        assert_eq!(named_for_two_ranks(&machine, "FI_EFA_IFACE"), ["rdmap1s0", "rdmap2s0"]);
        assert_eq!(named_for_two_ranks(&machine, "UCX_NET_DEVICES"), ["-", "-"]);
    }
    for other in [nvswitch_port, ("mlx5_0", "Ethernet", 400, "0-1")] {
        let machine = with_cards(&[
            other,
            ("mlx5_1", "InfiniBand", 400, "0-1"),
            ("mlx5_2", "InfiniBand", 400, "2-3"),
        ]);
        assert_eq!(named_for_two_ranks(&machine, "UCX_NET_DEVICES"), ["mlx5_1:1", "mlx5_2:1"]);
    }
    let machine =
        with_cards(&[("mlx5_0", "Ethernet", 25, "0-1"), ("mlx5_1", "InfiniBand", 200, "2-3")]);
    assert_eq!(named_for_two_ranks(&machine, "UCX_NET_DEVICES"), ["mlx5_1:1"; 2]);
}

#[test]
fn a_node_with_no_card_or_with_a_bad_one_is_refused() {
    let site = Site::new();
    let lab = project("examples/lab.json");
    let step = site.steprun(&format!("--topology {} --nic-bind=closest", lab.display())).run();
    step.is_refused(&["no RDMA or Slingshot card"]);
    site.write("node", r#"{"cores": ["0"], "nics": [{"name": "a,b"}]}"#);
    site.steprun("--topology node").run().is_refused(&["not the name of a network card"]);
}

/// Returns the flags that plan four ranks on the machine in an hwloc XML file, each with the
/// network cards closest to its GPU.
fn four_ranks_on(file: &str) -> String {
    let file = project("../shared/topologies/flux").join(file);
    format!("--topology {} -n4 --gpu-bind=map_gpu:0,1,2,3 --nic-bind=closest", file.display())
}

#[test]
#[ignore = "needs ../shared"]
fn exports_have_their_cards() {
    // On this recorded machine, the first GPU is at 0000:4e:00.0, and the third GPU has no
    // network card on its PCI switch.
    let cards = named(&Site::new(), &four_ranks_on("ipa20.xml"), "UCX_NET_DEVICES");
    assert_eq!(cards, ["mlx5_0:1,mlx5_1:1", "mlx5_2:1", "mlx5_3:1", "mlx5_3:1"]);
    let cards = named(&Site::new(), &four_ranks_on("tuo.SPX.xml"), "FI_CXI_DEVICE_NAME");
    assert_eq!(cards, ["cxi0", "cxi1", "cxi2", "cxi3"]);
}
