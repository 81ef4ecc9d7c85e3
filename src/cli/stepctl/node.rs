//! `stepctl node`: draws the machine, or turns Slurm's `gres.conf` into `[[gpu]]` config entries.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use steprun_discover::input::{FileKind, read_text};
use steprun_discover::machine::{GpuEntry, Machine, driver, gres_conf};
use steprun_plan::node::{Node, NodeIndex};

use super::{Common, LOGGER, TopologyFlag, print_json};
use crate::render::picture;

/// Show the machine's CPUs, NUMA nodes and GPUs
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    topology: TopologyFlag,
    /// Print the config's [[gpu]] entries for the GPUs that Slurm's gres.conf gives this node
    #[arg(long, value_name = "FILE")]
    gres_conf: Option<PathBuf>,
    /// With --gres-conf, the NodeName to look for in gres.conf [default: this host's name]
    #[arg(long, value_name = "NAME", requires = "gres_conf")]
    node_name: Option<String>,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let node = self.node()?;
        LOGGER.say_all(&node.notices);
        match &self.gres_conf {
            Some(path) => self.print_gpu_entries(out, path, &node)?,
            None if self.common.json => print_json(out, &node.node)?,
            None => write!(out, "{}{}", picture::draw(&node, None), picture::gpu_table(&node))?,
        }
        Ok(0)
    }

    fn node(&self) -> Result<Machine> {
        if let Some(path) = &self.topology.topology {
            return Ok(Machine::load(path)?);
        }
        // The `[[gpu]]` entries made from `gres.conf` are to replace those in the config, so the
        // config's entries are not used to find the GPUs.
        if self.gres_conf.is_some() {
            return Ok(Machine::discover(None)?);
        }
        driver::keep();
        let mut node = Machine::survey(self.common.config()?.gpus.as_deref())?;
        // Only `stepctl node --json` shows the size of each GPU's memory, which takes a call to the
        // driver.
        if self.common.json {
            let gpus: Vec<NodeIndex> = node.gpu_indices().collect();
            node.learn_sizes(&gpus);
        }
        Ok(node)
    }

    /// Prints the `[[gpu]]` entries that describe the GPUs which the `gres.conf` at `path` gives
    /// to `node`.
    fn print_gpu_entries(&self, out: &mut dyn Write, path: &Path, node: &Node) -> Result<()> {
        let name = self.node_name.as_deref().or(node.name.as_deref()).unwrap_or("this node");
        let entries = gres_conf::entries(&read_text(path, FileKind::GRES_CONF)?, name, node)
            .with_context(|| path.display().to_string())?;
        if self.common.json {
            return print_json(out, &serde_json::json!({"version": 1, "gpu": entries}));
        }
        if entries.is_empty() {
            writeln!(out, "# No entries are needed: the GPUs are discovered, as with AutoDetect.")?;
        }
        let tables: Vec<String> = entries.iter().map(toml_table).collect();
        Ok(write!(out, "{}", tables.join("\n"))?)
    }
}

/// Writes one GPU as a `[[gpu]]` table of the config file.
fn toml_table(entry: &GpuEntry) -> String {
    let keys = [
        ("file", Some(entry.file.display().to_string())),
        ("type", entry.kind.clone()),
        ("cpus", entry.cpus.as_ref().map(ToString::to_string)),
        ("vendor", entry.vendor.clone()),
    ];
    let mut table = String::from("[[gpu]]\n");
    for (key, value) in keys {
        if let Some(value) = value {
            // A string as JSON quotes it is a valid string in TOML too.
            table += &format!("{key} = {}\n", serde_json::Value::from(value));
        }
    }
    table
}
