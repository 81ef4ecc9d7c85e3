//! The node as `stepctl node --json` prints it and `--topology` reads it.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize, Serializer};

use super::{Gpu, Node, Numa};
use crate::limits::{MAX_CPUS, MAX_GPUS, at_most};
use crate::units::{Bytes, CpuSet};

const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Description {
    version: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory: Option<Bytes>,
    #[serde(deserialize_with = "at_most::<_, _, MAX_CPUS>")]
    cores: Vec<CpuSet>,
    #[serde(deserialize_with = "at_most::<_, _, MAX_CPUS>")]
    sockets: Vec<CpuSet>,
    #[serde(deserialize_with = "at_most::<_, _, MAX_CPUS>")]
    l3: Vec<CpuSet>,
    #[serde(deserialize_with = "at_most::<_, _, MAX_CPUS>")]
    numa: Vec<Numa>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "at_most::<_, _, MAX_CPUS>")]
    memory_only_numa: Vec<usize>,
    #[serde(deserialize_with = "at_most::<_, _, MAX_GPUS>")]
    gpus: Vec<Gpu>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "at_most::<_, _, MAX_GPUS>")]
    unlisted: Vec<Gpu>,
}

pub fn read(text: &str) -> Result<Node> {
    // First on its own, so that a later version's keys are not reported as mistakes.
    #[derive(Deserialize)]
    struct Versioned {
        version: Option<u32>,
    }
    let version = serde_json::from_str::<Versioned>(text)?.version.unwrap_or(VERSION);
    ensure!(version == VERSION, "it has version {version}, and this steprun reads {VERSION}");
    let Description {
        version: _,
        name,
        memory,
        cores,
        sockets,
        l3,
        numa,
        memory_only_numa,
        gpus,
        unlisted,
    } = serde_json::from_str(text)?;
    for id in &memory_only_numa {
        ensure!(*id < MAX_CPUS, "NUMA node {id} is past the limit of {MAX_CPUS}");
        ensure!(numa.iter().all(|other| other.id != *id), "NUMA node {id} is listed twice");
    }
    Ok(Node {
        name,
        memory,
        cores,
        sockets,
        l3,
        numa,
        memory_only_numa,
        gpus,
        unlisted,
        ..Node::default()
    })
}

impl Serialize for Node {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Node {
            name, memory, cores, sockets, l3, numa, memory_only_numa, gpus, unlisted, ..
        } = self.clone();
        let version = Some(VERSION);
        Description {
            version,
            name,
            memory,
            cores,
            sockets,
            l3,
            numa,
            memory_only_numa,
            gpus,
            unlisted,
        }
        .serialize(serializer)
    }
}
