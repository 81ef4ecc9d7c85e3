//! Tests that steprun refuses damaged and malicious `--topology` files, and uses only bounded
//! memory and CPU time to do so.

use std::os::unix::fs::symlink;
use std::path::Path;

use nix::sys::stat::Mode;
use serde_json::{Value, json};
use support::{Outcome, Rng, Run, Site};

use crate::descriptions::EXPORT;
use crate::machine::{CPUS, Machine, NUMA};

fn limited(topology: &Path) -> Outcome {
    let script = "ulimit -v 262144 && ulimit -t 20 && exec stepctl node --topology \"$1\"";
    Site::new().shell(script).arg("sh").arg(topology).run()
}

#[track_caller]
fn refused(text: &str, cause: &str) {
    let site = Site::new();
    limited(&site.write("node", text)).is_refused(&[cause]);
}

#[test]
fn an_export_cut_anywhere_is_refused() {
    let whole = EXPORT.trim_end();
    for length in 0..whole.len() {
        assert!(
            steprun_discover::machine::Machine::parse(&whole[..length]).is_err(),
            "cut at {length}"
        );
    }
    for length in [60, 700, 777, whole.len() - 3] {
        refused(&whole[..length], "cut short");
    }
}

fn topology(body: String) -> String {
    format!("<topology version=\"2.0\">{body}</topology>")
}

#[test]
fn foreign_and_absurd_xml_is_refused() {
    refused("<html><body/></html>", "XML of <html>, not hwloc's");
    refused("<topology version=\"4.0\"/>", "versions 1 to 3");
    refused(&topology(String::new()), "no CPUs");
    refused(&EXPORT.repeat(2), "second document");
    refused(&topology("<object>".repeat(1 << 20)), "nested more than");
    refused(&topology(format!("<a {}/>", "b='' ".repeat(1 << 20))), "tag is longer");
    refused(&topology("<object type='Core' cpuset='0x1'/>".repeat(1 << 18)), "more than 8192");
    refused(
        &topology(format!("<object type='PU' cpuset='0x1{}'/>", ",".repeat(300))),
        "limit of 8192",
    );
    refused(&topology("<object type='PU' cpuset='0xf...f'/>".into()), "not a cpuset");
    let gpu = "<object type='PCIDev' pci_busid='01:00.0' pci_type='0302 [10de:1]'/>";
    refused(&topology(gpu.repeat(2000)), "more than 1024 GPUs");
}

/// Describes a GPU whose device file has the major and minor numbers of `/dev/null`.
fn gpu_numbered_1_3(file: &str) -> Value {
    json!({"devices": [{"file": file, "major": 1, "minor": 3}]})
}

#[test]
fn two_gpus_that_the_ledger_could_not_tell_apart_are_refused() {
    let node =
        json!({"cores": ["0"], "gpus": [gpu_numbered_1_3("/dev/a"), gpu_numbered_1_3("/dev/b")]});
    refused(&node.to_string(), "GPUs 0 and 1 are both char-1:3");
    refused(r#"{"cores": ["0"], "gpus": [{"uuid": "1"}, {}]}"#, "GPUs 0 and 1 are both 1");
}

fn topology_that_uses(entity: &str) -> String {
    format!("<topology><info name=\"HostName\" value=\"&{entity};\"/></topology>")
}

#[test]
fn entities_are_never_expanded() {
    let laughs: String =
        (1..40).map(|it| format!("<!ENTITY e{it} \"&e{0};&e{0};\">", it - 1)).collect();
    refused(
        &format!("<!DOCTYPE topology [<!ENTITY e0 \"ha\">{laughs}]>{}", topology_that_uses("e39")),
        "e39",
    );
    refused(
        &format!(
            "<!DOCTYPE topology [<!ENTITY own SYSTEM \"node\">]>{}",
            topology_that_uses("own")
        ),
        "own",
    );
}

#[test]
fn json_that_would_fill_memory_is_refused() {
    refused(&format!("{{\"cores\": [{}\"0\"]}}", "\"8191\",".repeat(1 << 19)), "limit of 8192");
    refused(&format!("{{\"gpus\": [{}{{}}]}}", "{},".repeat(1 << 20)), "limit of 1024");
    refused(&format!("{{\"cores\": {}", "[".repeat(1 << 20)), "line 1");
    limited(Path::new("/dev/zero")).is_refused(&["32 MiB for a topology"]);
}

#[test]
fn damage_to_a_description_never_panics() {
    let mut rng = Rng::with_seed(7);
    let mut accepted = 0;
    for sample in [EXPORT, include_str!("../../examples/lab.json")] {
        for _ in 0..1500 {
            let mut bytes = sample.as_bytes().to_vec();
            for _ in 0..rng.usize(1..3) {
                let at = rng.usize(..bytes.len());
                bytes[at] = bytes[rng.usize(..bytes.len())];
            }
            if let Ok(node) =
                steprun_discover::machine::Machine::parse(str::from_utf8(&bytes).unwrap())
            {
                accepted += 1;
                assert_eq!(
                    steprun_discover::machine::Machine::parse(
                        &serde_json::to_string(&node.node).unwrap()
                    )
                    .unwrap(),
                    node
                );
                assert!(steprun::render::picture::draw(&node, None).contains('┌'));
            }
        }
    }
    assert!(accepted > 100, "only {accepted} got past the parser");
}

#[test]
fn a_tree_with_parts_missing_is_refused_by_their_names() {
    for path in [
        CPUS.to_owned(),
        format!("{CPUS}/online"),
        format!("{CPUS}/cpu3/topology/thread_siblings_list"),
        format!("{CPUS}/cpu2/topology/core_siblings_list"),
        format!("{CPUS}/cpu2/cache"),
        format!("{NUMA}/node1/cpulist"),
        "proc/driver/nvidia/capabilities/gpu0/mig/gi1/access".into(),
        "sys/class/kfd/kfd/topology/nodes/1/properties".into(),
    ] {
        let machine = Machine::new(2, 2, 2);
        machine.nvidia(1, 0, "GPU-a", "0");
        machine.mig(0, 1, 12);
        machine.amd(1, 2, 128, "0");
        machine.remove(&path);
        limited(&machine.path("")).is_refused(&[&format!("{path} is missing")]);
    }
}

/// Builds a fake sysfs tree in which `trap` creates `file`, and reads the tree under resource
/// limits.
fn with_trap_at(file: &str, trap: &dyn Fn(&Path)) -> Outcome {
    let machine = Machine::new(1, 2, 2);
    machine.remove(file);
    trap(&machine.path(file));
    limited(&machine.path(""))
}

#[test]
fn a_tree_of_traps_is_refused() {
    let siblings = format!("{CPUS}/cpu1/topology/thread_siblings_list");
    with_trap_at(&siblings, &|path| symlink("/dev/zero", path).unwrap()).is_refused(&["too large"]);
    with_trap_at(&siblings, &|path| symlink(path, path).unwrap())
        .is_refused(&["cannot read", &siblings]);
    with_trap_at(&siblings, &|path| nix::unistd::mkfifo(path, Mode::S_IRWXU).unwrap())
        .is_refused(&[&siblings]);
    with_trap_at(&siblings, &|path| std::fs::write(path, "0-1").unwrap())
        .is_refused(&["CPU 0 twice"]);
    with_trap_at(&siblings, &|path| std::fs::write(path, "0-4000000000").unwrap())
        .is_refused(&["past the limit"]);
}

#[test]
fn the_largest_node_is_drawn_within_the_limits() {
    let cpus: Vec<String> = (0..8192).map(|cpu| cpu.to_string()).collect();
    let numa: Vec<_> = (0..8192).map(|id| json!({"id": id, "cpus": cpus[id]})).collect();
    let gpus: Vec<_> = cpus[7168..].iter().map(|cpu| json!({"cpus": cpu})).collect();
    let node = json!({"cores": cpus, "sockets": cpus, "l3": cpus, "numa": numa, "gpus": gpus});
    let site = Site::new();
    let picture = limited(&site.write("node", node.to_string())).succeeds().stdout;
    assert!(picture.contains("8191 │ GPU 1023"));
}
