//! Fuzzes the parsers for descriptions of a node: JSON, hwloc's XML, and Slurm's `gres.conf` with
//! its bracketed lists such as `n[1-4]`.

use std::collections::HashSet;

use steprun::render::picture;
use steprun_discover::host_list;
use steprun_discover::machine::{Machine, gres_conf};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::node::Node;

use crate::invariants::{Case, check_picture};
use crate::support::{NODES, assert_printable};

pub fn description(input: &[u8]) {
    if let Ok(node) = Machine::parse(&String::from_utf8_lossy(input)) {
        check(&node);
    }
}

/// Checks that a node survives a round trip through JSON, can be drawn, and can have ordinary steps
/// planned on it.
pub fn check(node: &Node) {
    let read_back = Machine::parse(&serde_json::to_string(node).unwrap()).unwrap();
    assert_eq!(&*read_back, node);
    // If two GPUs had the same identity, a step that held one would seem to hold both.
    let names: HashSet<String> = node.gpu_indices().map(|gpu| node.gpu_identity(gpu)).collect();
    assert_eq!(names.len(), node.gpus.len(), "{names:?}");
    check_picture(&picture::draw(node, None));
    assert_printable(&picture::gpu_table(node));
    Case::whole(node).try_usual_steps();
}

pub fn gres_conf(input: &[u8]) {
    let node = &NODES[0];
    let Ok(entries) = gres_conf::entries(&String::from_utf8_lossy(input), "n1", node) else {
        return;
    };
    let files: HashSet<_> = entries.iter().map(|entry| &entry.file).collect();
    assert!(files.len() == entries.len() && files.len() <= MAX_GPUS);
    assert!(files.iter().all(|file| file.is_absolute()));
    assert!(entries.iter().flat_map(|entry| &entry.cpus).all(|cpus| cpus.is_subset(&node.cpus())));
}

/// Checks that testing whether a list such as `n[1-4]` contains a name agrees with expanding the
/// list.
pub fn bracket_list(input: &[u8]) {
    let list = String::from_utf8_lossy(input);
    let has_n1 = host_list::contains(&list, "n1");
    let Ok(names) = host_list::expand(&list, 64) else { return };
    assert!(names.len() <= 64);
    assert_eq!(has_n1.unwrap(), names.iter().any(|name| name == "n1"));
    for name in [names.first(), names.last()].into_iter().flatten() {
        assert!(host_list::contains(&list, name).unwrap(), "{list} lacks {name}");
    }
}
