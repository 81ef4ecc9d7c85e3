//! Tests of `--topology` files, in steprun's JSON and in hwloc's XML.

use std::fs;

use serde_json::{Value, json};
use support::{Run, Site, project};

use crate::{column, node_at, node_of};

pub const EXPORT: &str = include_str!("export.xml");

#[test]
fn the_examples_read_back_as_they_are_written() {
    for name in ["lab", "smt", "32-cpus", "frontier"] {
        let path = project(&format!("examples/{name}.json"));
        let written: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        assert_eq!(node_at(&path).json(), written);
    }
}

#[test]
fn this_machine_reads_back_and_has_the_cpus_that_we_may_use() {
    let node = Site::new().stepctl("node --json").run().json();
    assert_eq!(node_of(node.to_string()).json(), node);
    let cpus = steprun_discover::machine::Machine::parse(&node.to_string()).unwrap().cpus();
    assert!(steprun_discover::job::affinity().unwrap().is_subset(&cpus));
}

#[test]
fn only_cores_are_required_and_the_rest_is_put_in_order() {
    let node =
        node_of(r#"{"cores": ["8191", "3,1"], "gpus": [{"pci": "3B:00.0", "links": [1]}, {}]}"#)
            .json();
    assert_eq!(node["cores"], json!(["1,3", "8191"]));
    assert_eq!(column(&node, "vendor"), json!(["nvidia", "nvidia"]));
    assert_eq!(column(&node, "pci"), json!(["0000:3b:00.0", null]));
    assert_eq!(column(&node, "links"), json!([[1], [0]]));
}

#[test]
fn a_contradictory_description_is_refused_with_the_cause() {
    for (rest, cause) in [
        (r#""version": 2, "new": 1"#, "version 2"),
        (r#""gpu": []"#, "unknown field `gpu`"),
        (r#""gpus": [{"kind": "v100"}]"#, "unknown field `kind`"),
        (r#""gpus": [{"vendor": "arm"}]"#, "unknown variant `arm`"),
        (r#""gpus": [{"cpus": "0-5"}]"#, "GPU 0: it is near CPU 4-5"),
        (r#""gpus": [{"pci": "4"}]"#, "not a PCI address"),
        (r#""gpus": [{"pci": "04:00.0"}, {"pci": "0000:04:00.0"}]"#, "GPUs 0 and 1 are both"),
        (r#""gpus": [{"uuid": "GPU-1,0"}]"#, "use only letters"),
        (r#""gpus": [{"links": [1]}]"#, "linked to GPU 1"),
        (r#""sockets": ["0-2", "2-3"]"#, "\"sockets\" lists CPU 2 twice"),
        (r#""l3": ["0-4"]"#, "CPU 4, which is in no core"),
        (r#""l3": [""]"#, "has no CPUs"),
        (
            r#""numa": [{"id": 0, "cpus": "0"}, {"id": 0, "cpus": "1"}]"#,
            "NUMA node 0 is listed twice",
        ),
        (r#""numa": [{"id": 0, "cpus": "0"}], "memory_only_numa": [0]"#, "0 is listed twice"),
        (r#""memory_only_numa": [8192]"#, "past the limit"),
        (r#""memory": 1000"#, "no unit"),
    ] {
        node_of(format!(r#"{{"cores": ["0-1", "2-3"], {rest}}}"#)).is_refused(&[cause]);
    }
    node_of("{}").is_refused(&["no cores"]);
    node_of(r#"{"cores": ["8192"]}"#).is_refused(&["limit of 8192", "line 1"]);
    node_of("").is_refused(&["empty"]);
    node_of("Machine (31GB total)").is_refused(&["neither JSON nor XML", "lstopo --of xml"]);
}

#[test]
fn an_export_gives_cards_and_tiles_but_no_bmc_or_switch() {
    let node = node_of(EXPORT).json();
    assert_eq!((&node["name"], &node["memory"]), (&json!("made-up"), &json!("3G")));
    assert_eq!(node["cores"], json!(["0,64", "1,65"]));
    assert_eq!(node["numa"], json!([{"id": 1, "cpus": "0,64"}, {"id": 2, "cpus": "1,65"}]));
    assert_eq!(column(&node, "type"), json!(["t4", "max1550", "max1550"]));
    assert_eq!(column(&node, "part"), json!([null, {"tile": 0}, {"tile": 1}]));
    assert_eq!(column(&node, "cpus"), json!(["1,65", "0,64", "0,64"]));
}

#[test]
fn a_numa_node_with_only_memory_can_be_bound_to_in_an_export_and_in_its_json() {
    let site = Site::new();
    let node = node_of(EXPORT).json();
    assert_eq!(node["memory_only_numa"], json!([0, 9]));
    for description in [EXPORT.to_owned(), node.to_string()] {
        site.write("node", description);
        let plan =
            site.steprun("--topology node --json --gres=none --mem-bind=map_mem:9").run().json();
        assert_eq!(plan["tasks"][0]["memory_policy"], json!({"bind": [9]}));
    }
}

#[test]
fn a_version_1_export_leaves_out_offline_cpus() {
    let node = node_of(
        r#"<topology><object type="Socket" cpuset="0x7"><object type="Cache" depth="3" cpuset="0x7">
             <object type="Core" cpuset="0x3"><object type="PU" cpuset="0x1" online_cpuset="0x1"/>
               <object type="PU" cpuset="0x2" online_cpuset="0x0"/></object>
             <object type="PU" cpuset="0x4"/></object></object></topology>"#,
    )
    .json();
    assert_eq!(node["cores"], json!(["0", "2"]));
    assert_eq!((&node["sockets"], &node["l3"]), (&json!(["0,2"]), &json!(["0,2"])));
}

fn os_device((name, key, value): &(&str, &str, &str)) -> String {
    format!("<object type='OSDev' name='{name}'><info name='{key}' value='{value}'/></object>")
}

fn amd_card(bus: usize, devices: &[(&str, &str, &str)]) -> String {
    let devices: String = devices.iter().map(os_device).collect();
    format!(
        "<object type='PCIDev' pci_busid='0{bus}:00.0' pci_type='0380 [1002:66a1]'>{devices}</object>"
    )
}

/// Returns an hwloc export with an AMD card for each element of `cards`. Each of a card's runtime
/// devices is given as its name, and the name and value of its `<info>` element.
fn amd_export(cards: &[&[(&str, &str, &str)]]) -> String {
    let cards: String =
        cards.iter().enumerate().map(|(bus, devices)| amd_card(bus, devices)).collect();
    format!("<topology><object type='PU' cpuset='0x1'/>{cards}</topology>")
}

#[test]
fn an_export_gives_partitions_and_only_the_uuids_that_tell_gpus_apart() {
    let node = node_of(amd_export(&[
        &[("rsmi0", "AMDUUID", "a"), ("rsmi1", "AMDUUID", "b")],
        &[("rsmi2", "AMDUUID", "c"), ("rsmi3", "AMDUUID", "c")],
        &[("rsmi4", "AMDUUID", "0000000000000000"), ("opencl0d4", "", ""), ("opencl1d4", "", "")],
        &[("opencl0d5", "", ""), ("opencl0d6", "", "")],
    ]))
    .json();
    let first = json!({"partition": 0});
    let second = json!({"partition": 1});
    assert_eq!(column(&node, "part"), json!([first, second, first, second, null, first, second]));
    assert_eq!(column(&node, "order"), json!([null, null, null, null, 4, 5, 6]));
    let uuids =
        json!(["GPU-000000000000000a", "GPU-000000000000000b", null, null, null, null, null]);
    assert_eq!(column(&node, "uuid"), uuids);
}

#[test]
fn a_model_whose_name_is_cut_keeps_its_type() {
    let site = Site::new();
    site.write("node.xml", amd_export(&[&[("rsmi0", "GPUModel", "deon Instinct MI50")]]));
    let plan = site.steprun("--topology node.xml --json --gres=gpu:mi50:1").run().json();
    assert_eq!(plan["step"]["gpus"], json!([0]));
}

#[test]
fn memory_with_no_unit_is_refused_with_the_amount_that_it_likely_means() {
    let site = Site::new();
    for (number, advice) in
        [("17179869184", "for bytes, write \"16G\""), ("16000", "\"16000M\""), ("-1", "above 0")]
    {
        node_of(format!(r#"{{"cores": ["0"], "memory": {number}}}"#)).is_refused(&[advice]);
        site.write("job.json", format!(r#"{{"memory": {number}}}"#));
        site.steprun("--allocation job.json true").run().is_refused(&[advice]);
        site.write("mine.toml", format!("memory.per_cpu = {number}"));
        site.steprun("--config mine.toml true").run().is_refused(&[advice]);
    }
}
