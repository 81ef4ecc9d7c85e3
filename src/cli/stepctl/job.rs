//! `stepctl job`.

use std::io::Write;

use anyhow::Result;
use serde_json::json;
use steprun_discover::job::Job;
use steprun_plan::message::{printable, ranges};

use super::{AllocationFlag, Common, LOGGER, TopologyFlag, print_json};
use crate::step::user::User;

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
            print_table(out, &rows(&allocation, user))?;
        }
        Ok(0)
    }
}

fn as_json(allocation: &Job, user: Option<User>) -> serde_json::Value {
    let defaults: serde_json::Map<_, _> = (allocation.inherited.iter())
        .map(|it| (it.flag.to_owned(), json!({"value": it.value, "source": it.source})))
        .collect();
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

/// A fact's name, its value and its source.
fn rows(allocation: &Job, user: Option<User>) -> Vec<[String; 3]> {
    let sources = &allocation.sources;
    let mut rows = Vec::new();
    let mut add = |name: &str, value: Option<String>, source: Option<&str>| {
        rows.extend(value.map(|value| [name, &value, source.unwrap_or_default()].map(printable)));
    };
    let gpus = ranges(allocation.gpus.iter().map(|gpu| gpu.0));
    let count = allocation.cpu_count.map(|count| format!("{count} at once"));
    let user = user.map(|user| format!("uid {}, gid {}", user.identity.uid, user.identity.gid));
    add("manager", Some(allocation.manager.unwrap_or("none").into()), None);
    add("job", allocation.job.clone(), sources.job.as_deref());
    add("inside step", allocation.parent_step.clone(), Some("STEPRUN_STEP_ID"));
    add(
        "nodes",
        sources.nodes.as_ref().map(|_| allocation.nodes.to_string()),
        sources.nodes.as_deref(),
    );
    add("CPUs", Some(allocation.cpus.to_string()), Some(&sources.cpus));
    add("CPU count", count, sources.cpu_count.as_deref());
    add("GPUs", Some(if gpus.is_empty() { "none".into() } else { gpus }), Some(&sources.gpus));
    add("memory", allocation.memory.map(|memory| memory.rounded()), sources.memory.as_deref());
    add("user", user, None);
    for default in &allocation.inherited {
        add(
            "default",
            Some(format!("--{}={}", default.flag, default.value)),
            Some(&default.source),
        );
    }
    rows
}

fn print_table(out: &mut dyn Write, rows: &[[String; 3]]) -> Result<()> {
    const WIDEST_COLUMN: usize = 40;
    let width = |column: usize| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.filter(|width| *width <= WIDEST_COLUMN).max().unwrap_or(0)
    };
    let (names, values) = (width(0), width(1));
    for [name, value, source] in rows {
        writeln!(out, "{}", format!("{name:names$}  {value:values$}  {source}").trim_end())?;
    }
    Ok(())
}
