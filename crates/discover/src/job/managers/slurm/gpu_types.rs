//! The types that Slurm gives the job's GPUs. A site may name them as it likes, such as `a100l`
//! for an A100 of 80G, and its users write that name in their flags.

use std::collections::{BTreeMap, BTreeSet};
use std::process::{Command, Stdio};

use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::request::{GpuCounts, Request};
use steprun_plan::units::CpuSet;

use super::{SlurmJob, lists};
use crate::job::Job;
use crate::job::variables::Variables;
use crate::machine::gres_conf;
use crate::{brackets, slurm_conf};

type Types = BTreeMap<NodeIndex, String>;

impl Job {
    /// In a Slurm job, fills in `gpu_types` if they could change which GPUs `request` gets.
    ///
    /// The sources are tried cheapest first, and only the last makes a call to `slurmctld`.
    pub fn learn_gpu_types(&mut self, node: &Node, request: &Request) {
        let (Some(slurm), Some(&first)) = (&self.slurm, self.gpus.first()) else { return };
        let first = &node[first];
        let are_alike = self
            .gpus
            .iter()
            .all(|&gpu| node[gpu].kind == first.kind && node[gpu].model == first.model);
        let is_our_name =
            |name: &str| first.kind.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(name));
        if request.gpu_types().all(|name| are_alike && is_our_name(name)) {
            return;
        }

        let mut types = in_gres_conf(node, slurm);
        let covers_the_job = |types: &Types| self.gpus.iter().all(|gpu| types.contains_key(gpu));
        // An exclusive job has all of a node's GPUs, whatever type it asked for.
        if !covers_the_job(&types)
            && are_alike
            && let Some(name) = only_type_asked_for(&Variables::Ours)
        {
            types = self.gpus.iter().map(|&gpu| (gpu, name.clone())).collect();
        }
        if !covers_the_job(&types)
            && let Some(report) = job_details(&Variables::Ours)
        {
            types.extend(in_job_details(&report, slurm));
        }
        types.retain(|gpu, _| self.gpus.contains(gpu));
        self.gpu_types = types;
    }
}

/// Returns the `Type=` that `gres.conf` gives each of the job's GPUs, if the file lists all the
/// node's. Under `AutoDetect` it often lists none.
fn in_gres_conf(node: &Node, slurm: &SlurmJob) -> Types {
    let Some(main) = slurm_conf::find() else { return Types::new() };
    let text = slurm_conf::lines(&main.with_file_name("gres.conf")).join("\n");
    let entries = gres_conf::entries(&text, &slurm.node_name, node).unwrap_or_default();
    if entries.len() != node.gpus.len() {
        return Types::new();
    }
    // The entries are in the order of Slurm's numbers.
    let typed = |&(gpu, id): &(NodeIndex, usize)| Some((gpu, entries.get(id)?.kind.clone()?));
    slurm.gpu_ids.iter().filter_map(typed).collect()
}

/// Returns the type that the job asked Slurm for, if its variables name exactly one.
fn only_type_asked_for(variables: &Variables) -> Option<String> {
    const COUNTS: [&str; 4] =
        ["SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET", "SLURM_GPUS_PER_TASK"];
    let per_task = variables.get("SLURM_TRES_PER_TASK").and_then(|list| lists::gpus_in_tres(&list));
    let mut names = BTreeSet::new();
    for text in COUNTS.into_iter().filter_map(|name| variables.get(name)).chain(per_task) {
        let counts = GpuCounts::parse(&text).ok()?;
        names.extend(counts.0.into_iter().filter_map(|count| count.kind));
    }
    if names.len() == 1 { names.pop_first() } else { None }
}

fn job_details(variables: &Variables) -> Option<String> {
    let mut scontrol = Command::new("scontrol");
    scontrol.args(["--details", "--", "show", "job", &super::job(variables)?.value]);
    let output = scontrol.stdin(Stdio::null()).output().ok()?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Reads this node's line of `scontrol --details show job`, which is like
/// `Nodes=n[1-2] CPU_IDs=0-7 Mem=256 GRES=gpu:v100:2(IDX:0-1),gpu:a100:1(IDX:2)`.
fn in_job_details(report: &str, slurm: &SlurmJob) -> Types {
    let mut types = Types::new();
    for line in report.lines() {
        let field = |key: &str| line.split_whitespace().find_map(|word| word.strip_prefix(key));
        let (Some(nodes), Some(gres)) = (field("Nodes="), field("GRES=")) else { continue };
        if !brackets::contains(nodes, &slurm.node_name).unwrap_or(false) {
            continue;
        }
        for (name, ids) in gres.split(')').filter_map(typed_gpus) {
            for (gpu, _) in slurm.gpu_ids.iter().filter(|(_, id)| ids.contains(*id)) {
                types.insert(*gpu, name.into());
            }
        }
    }
    types
}

/// Returns the type and Slurm's GPU numbers from text that ends as `gpu:v100:2(IDX:0-1` does.
fn typed_gpus(text: &str) -> Option<(&str, CpuSet)> {
    let (resources, ids) = text.split_once("(IDX:")?;
    let (name, _count) = resources.rsplit(',').next()?.strip_prefix("gpu:")?.split_once(':')?;
    Some((name, ids.parse().ok()?))
}
