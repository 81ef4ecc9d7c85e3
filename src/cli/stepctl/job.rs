//! `stepctl job`: shows the job that steprun finds itself in, and where each fact came from.

use std::io::Write;

use anyhow::Result;
use serde_json::json;
use steprun_discover::job::Job;
use steprun_plan::message::{printable, ranges};

use super::{AllocationFlag, Common, LOGGER, TopologyFlag, print_json};
use crate::step::user::User;

/// In the table of `stepctl job`, a value of more characters than this does not widen its column,
/// so that one long list of nodes or CPUs does not push the column of the values' sources off the
/// screen.
const MAX_VALUE_WIDTH: usize = 40;

/// Show the job's allocation, and where each fact came from
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    topology: TopologyFlag,
    #[command(flatten)]
    allocation: AllocationFlag,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let node = self.topology.node(&self.common.config()?)?;
        LOGGER.say_all(&node.notices);
        let (allocation, user) = self.allocation.allocation(&node, self.topology.cpu_source())?;
        LOGGER.say_all(&allocation.notices);
        if self.common.json {
            print_json(out, &as_json(&allocation, user))?;
        } else {
            print_facts(out, &facts(&allocation, user))?;
        }
        Ok(0)
    }
}

fn as_json(allocation: &Job, user: Option<User>) -> serde_json::Value {
    let mut defaults = serde_json::Map::new();
    for default in &allocation.inherited {
        let value = json!({"value": default.value, "source": default.source});
        defaults.insert(default.flag.to_owned(), value);
    }
    json!({
        "version": 1,
        "manager": allocation.manager,
        "job": allocation.job,
        "parent_step": allocation.parent_step,
        "nodes": allocation.nodes,
        "cpus": allocation.cpus,
        "cpu_count": allocation.cpu_count,
        "gpus": allocation.gpus,
        "memory": allocation.memory,
        "user": user.map(|user| json!({"uid": user.identity.uid, "gid": user.identity.gid})),
        "defaults": defaults,
        "sources": allocation.sources,
        "notices": allocation.notices.iter().map(|notice| &notice.text).collect::<Vec<_>>(),
    })
}

/// One line of the output of `stepctl job`.
struct Fact {
    name: &'static str,
    value: String,
    /// The variable, file or kernel interface that the value on this line of `stepctl job` came
    /// from. May be empty.
    source: String,
}

impl Fact {
    fn new(name: &'static str, value: &str, source: Option<&str>) -> Self {
        Self { name, value: printable(value), source: printable(source.unwrap_or_default()) }
    }
}

fn facts(allocation: &Job, user: Option<User>) -> Vec<Fact> {
    let sources = &allocation.sources;
    let mut facts = vec![Fact::new("manager", allocation.manager.unwrap_or("none"), None)];
    if let Some(job) = &allocation.job {
        facts.push(Fact::new("job", job, sources.job.as_deref()));
    }
    if let Some(step) = &allocation.parent_step {
        facts.push(Fact::new("inside step", step, Some("STEPRUN_STEP_ID")));
    }
    if let Some(source) = &sources.nodes {
        facts.push(Fact::new("nodes", &allocation.nodes.to_string(), Some(source)));
    }
    facts.push(Fact::new("CPUs", &allocation.cpus.to_string(), Some(&sources.cpus)));
    if let Some(count) = allocation.cpu_count {
        let count = format!("{count} at once");
        facts.push(Fact::new("CPU count", &count, sources.cpu_count.as_deref()));
    }
    let gpus = ranges(allocation.gpus.iter().map(|gpu| gpu.0));
    let gpus = if gpus.is_empty() { "none" } else { &gpus };
    facts.push(Fact::new("GPUs", gpus, Some(&sources.gpus)));
    if let Some(memory) = allocation.memory {
        facts.push(Fact::new("memory", &memory.rounded(), sources.memory.as_deref()));
    }
    if let Some(user) = user {
        let ids = format!("uid {}, gid {}", user.identity.uid, user.identity.gid);
        facts.push(Fact::new("user", &ids, None));
    }
    for default in &allocation.inherited {
        let flag = format!("--{}={}", default.flag, default.value);
        facts.push(Fact::new("default", &flag, Some(&default.source)));
    }
    facts
}

fn print_facts(out: &mut dyn Write, facts: &[Fact]) -> Result<()> {
    let name_width = facts.iter().map(|fact| fact.name.len()).max().unwrap_or(0);
    let value_widths = facts.iter().map(|fact| fact.value.chars().count());
    let value_width = value_widths.filter(|&width| width <= MAX_VALUE_WIDTH).max().unwrap_or(0);
    for Fact { name, value, source } in facts {
        let line = format!("{name:name_width$}  {value:value_width$}  {source}");
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}
