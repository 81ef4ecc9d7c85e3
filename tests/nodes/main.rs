//! Tests of how steprun learns about a node, from `--topology` files, from the kernel, from GPU
//! drivers and from variables such as `CUDA_VISIBLE_DEVICES`, and of the picture that
//! `stepctl node` draws.

mod amd;
mod configured;
mod containers;
mod descriptions;
mod drivers;
mod faults;
mod gres_conf;
mod hostile;
mod kernel;
mod large;
mod memory;
mod nics;
mod picture;
mod recorded;
mod trees;
mod visibility;

use std::path::Path;

use serde_json::Value;
use support::{Outcome, Run, Site, machine};

fn node_at(path: &Path) -> Outcome {
    Site::new().stepctl("node --json --topology").arg(path).run()
}

fn node_of(description: impl AsRef<[u8]>) -> Outcome {
    let site = Site::new();
    node_at(&site.write("node", description))
}

/// Returns the value of `key` for each GPU in a node's JSON, as an array.
fn column(node: &Value, key: &str) -> Value {
    node["gpus"].as_array().unwrap().iter().map(|gpu| gpu[key].clone()).collect()
}
