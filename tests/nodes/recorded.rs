//! Tests that compare what steprun finds in recordings of real machines with what hwloc finds
//! there.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use support::{Run, Site, shared};

use crate::{column, node_at, node_of};

const EXPECTED: &str = ".expected.json";

/// Returns the paths, without their extensions, of the recordings of real machines in `folder`.
fn recordings(folder: &str) -> Vec<String> {
    let paths = fs::read_dir(shared(folder)).unwrap().map(|entry| entry.unwrap().path());
    let stems: Vec<String> =
        paths.filter_map(|path| path.to_str()?.strip_suffix(EXPECTED).map(str::to_owned)).collect();
    assert!(stems.len() >= 6, "{folder} has only {stems:?}");
    stems
}

fn check(stem: &str, topology: PathBuf) {
    let node = node_at(&topology).json();
    let expected: Value =
        serde_json::from_slice(&fs::read(format!("{stem}{EXPECTED}")).unwrap()).unwrap();
    for key in ["cores", "sockets", "l3", "numa"] {
        assert_eq!(node[key], expected[key], "{key} of {stem}");
    }
    for key in ["pci", "cpus"] {
        assert_eq!(column(&node, key), column(&expected, key), "{key} of the GPUs of {stem}");
    }
    assert_eq!(node_of(node.to_string()).json(), node, "{stem} does not read back");
    let picture = Site::new().stepctl("node --topology").arg(topology).run().succeeds().stdout;
    assert!(picture.lines().all(|line| line.chars().count() <= 100), "{picture}");
}

#[test]
#[ignore = "needs ../shared"]
fn every_xml_export_reads_as_hwloc_reads_it() {
    for stem in recordings("topologies/hwloc-xml") {
        check(&stem, format!("{stem}.xml").into());
    }
}

#[test]
#[ignore = "needs ../shared and bzip2"]
fn every_recorded_tree_reads_as_hwloc_reads_it() {
    for stem in recordings("topologies/sysfs") {
        let site = Site::new();
        site.command("tar")
            .args(["--strip-components=1", "-xf", &format!("{stem}.tar.bz2")])
            .run()
            .succeeds();
        check(&stem, site.path(""));
    }
}

fn exported_node(name: &str) -> Value {
    node_at(&shared(&format!("topologies/hwloc-xml/{name}.xml"))).json()
}

#[test]
#[ignore = "needs ../shared"]
fn exports_give_each_gpus_vendor_type_uuid_and_links() {
    let power8 = exported_node("power8gpudistances");
    let tioga = exported_node("eas-tioga");
    assert_eq!(column(&power8, "links"), json!([[1], [0], [3], [2]]));
    assert_eq!(power8["gpus"][0]["type"], "p100");
    assert_eq!(power8["gpus"][0]["uuid"], "GPU-77bf6b9a-6906-5a93-d28b-b77d2c23d1d2");
    assert_eq!(tioga["gpus"][4]["vendor"], "amd");
    assert_eq!(tioga["gpus"][4]["uuid"], "GPU-e850aef0615db971");
}

#[test]
#[ignore = "needs ../shared"]
fn exports_whose_uuids_are_zeros_give_their_cards_and_partitions() {
    for (name, kind, each) in
        [("ipa20", "h100", 1), ("tuo.SPX", "mi300a", 1), ("tuo.CPX", "mi300a", 6)]
    {
        let node = node_at(&shared(&format!("topologies/flux/{name}.xml"))).json();
        let gpus = node["gpus"].as_array().unwrap();
        let cards = gpus.chunk_by(|a, b| a["pci"] == b["pci"]);
        assert_eq!(cards.map(<[_]>::len).collect::<Vec<_>>(), [each; 4], "{name}");
        assert!(gpus.iter().all(|gpu| gpu["type"] == kind && gpu["uuid"].is_null()), "{node}");
        assert_eq!(node_of(node.to_string()).json(), node, "{name} does not read back");
    }
}

#[test]
#[ignore = "needs ../shared"]
fn the_frontier_example_has_the_layout_of_its_recorded_twin() {
    let tioga = node_at(&shared("topologies/hwloc-xml/eas-tioga.xml")).json();
    let example = node_at(&support::project("examples/frontier.json")).json();
    for key in ["cores", "sockets", "l3", "numa"] {
        assert_eq!(example[key], tioga[key]);
    }
    assert_eq!(column(&example, "cpus"), column(&tioga, "cpus"));
}
