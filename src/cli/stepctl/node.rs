//! `stepctl node`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use steprun_discover::input::{FileKind, read_text};
use steprun_discover::machine::{GpuEntry, Machine, driver, gres_conf};
use steprun_plan::node::Node;

use super::{Common, LOGGER, TopologyFlag, print_json};
use crate::render::picture;

/// Show the node's CPUs, NUMA nodes and GPUs
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    topology: TopologyFlag,
    /// Print the config's [[gpu]] entries for the GPUs that Slurm's gres.conf gives this node
    #[arg(long, value_name = "FILE")]
    gres_conf: Option<PathBuf>,
    /// The NodeName to look for in gres.conf [default: the node's name]
    #[arg(long, value_name = "NAME", requires = "gres_conf")]
    node_name: Option<String>,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let node = match &self.topology.topology {
            Some(path) => Machine::load(path)?,
            None if self.gres_conf.is_some() => Machine::discover(None)?,
            None => {
                driver::keep();
                let mut node = Machine::survey(self.common.config()?.gpus.as_deref())?;
                node.learn_sizes(&Vec::from_iter(node.gpu_indices().filter(|_| self.common.json)));
                node
            }
        };
        LOGGER.say_all(&node.notices);
        match &self.gres_conf {
            Some(path) => self.print_entries(out, path, &node)?,
            None if self.common.json => print_json(out, &node.node)?,
            None => write!(out, "{}{}", picture::draw(&node, None), picture::gpu_table(&node))?,
        }
        Ok(0)
    }

    fn print_entries(&self, out: &mut dyn Write, path: &Path, node: &Node) -> Result<()> {
        let name =
            self.node_name.as_ref().or(node.name.as_ref()).map_or("this node", String::as_str);
        let entries = gres_conf::entries(&read_text(path, FileKind::GRES_CONF)?, name, node)
            .with_context(|| path.display().to_string())?;
        if self.common.json {
            return print_json(out, &serde_json::json!({"version": 1, "gpu": entries}));
        }
        if entries.is_empty() {
            writeln!(out, "# No entries are needed: the GPUs are discovered, as with AutoDetect.")?;
        }
        Ok(write!(out, "{}", entries.iter().map(table).collect::<Vec<_>>().join("\n"))?)
    }
}

fn table(entry: &GpuEntry) -> String {
    let keys = [
        ("file", Some(entry.file.display().to_string())),
        ("type", entry.kind.clone()),
        ("cpus", entry.cpus.as_ref().map(ToString::to_string)),
        ("vendor", entry.vendor.clone()),
    ];
    // JSON's escapes are TOML's too.
    let line = |(key, value): (&str, Option<String>)| {
        Some(format!("{key} = {}\n", serde_json::Value::from(value?)))
    };
    "[[gpu]]\n".to_owned() + &keys.into_iter().filter_map(line).collect::<String>()
}
