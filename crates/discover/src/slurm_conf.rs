//! The few settings that steprun reads from Slurm's own config files.
//!
//! `slurm.conf` and `cgroup.conf` are each read at most once by a process, when first needed. A
//! file that is missing or unreadable counts as empty.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::host_list;
use crate::input::{FileKind, read_text};

/// The directories in which packages, a configless `slurmd` and a build from source keep
/// `slurm.conf`.
const DIRECTORIES: [&str; 4] =
    ["/etc/slurm", "/run/slurm/conf", "/usr/local/etc", "/etc/slurm-llnl"];

/// How many levels of `Include` lines are followed.
const MAX_INCLUDE_DEPTH: usize = 8;

static PATH: LazyLock<Option<PathBuf>> = LazyLock::new(search);
static SLURM_CONF: LazyLock<Vec<String>> =
    LazyLock::new(|| PATH.as_deref().map(lines).unwrap_or_default());
static CGROUP_CONF: LazyLock<Vec<String>> = LazyLock::new(|| lines_beside("cgroup.conf"));

/// Returns the path of `slurm.conf`, if this host has that file.
pub fn find() -> Option<PathBuf> {
    PATH.clone()
}

fn search() -> Option<PathBuf> {
    let named = std::env::var_os("SLURM_CONF").map(PathBuf::from);
    let usual = DIRECTORIES.map(|directory| Path::new(directory).join("slurm.conf"));
    named.into_iter().chain(usual).find(|path| path.is_file())
}

/// Returns the [`lines`] of the file called `name` in the directory of `slurm.conf`.
pub fn lines_beside(name: &str) -> Vec<String> {
    PATH.as_ref().map(|path| lines(&path.with_file_name(name))).unwrap_or_default()
}

/// Whether Slurm lets a task open only its step's GPUs. False if the config cannot be read.
pub fn constrains_devices() -> bool {
    uses_task_cgroups() && is_turned_on(&CGROUP_CONF, "ConstrainDevices")
}

fn uses_task_cgroups() -> bool {
    last_value(&SLURM_CONF, "TaskPlugin").is_some_and(|plugins| plugins.contains("cgroup"))
}

/// How Slurm limits a step's memory.
pub struct MemoryLimit {
    /// Whether `AllowedRAMSpace` lets a step use more memory than it asked for.
    pub has_allowance: bool,
    /// Whether Slurm's limit applies to memory and swap together.
    pub covers_swap: bool,
}

/// Returns how Slurm limits a step's memory. Returns `None` if Slurm sets no such limit, or if the
/// config cannot be read.
pub fn memory_limit() -> Option<MemoryLimit> {
    let counts_memory = last_value(&SLURM_CONF, "SelectTypeParameters")
        .is_some_and(|parameters| parameters.to_lowercase().contains("memory"));
    if !(counts_memory && uses_task_cgroups() && is_turned_on(&CGROUP_CONF, "ConstrainRAMSpace")) {
        return None;
    }
    Some(MemoryLimit {
        has_allowance: is_percentage_above("AllowedRAMSpace", 100.0),
        covers_swap: is_turned_on(&CGROUP_CONF, "ConstrainSwapSpace")
            && !is_percentage_above("AllowedSwapSpace", 0.0),
    })
}

/// Whether `cgroup.conf` sets `key` to a number greater than `percent`.
fn is_percentage_above(key: &str, percent: f64) -> bool {
    last_value(&CGROUP_CONF, key).and_then(|text| text.parse().ok()) > Some(percent)
}

fn is_turned_on(lines: &[String], key: &str) -> bool {
    last_value(lines, key)
        .is_some_and(|value| matches!(value.to_lowercase().as_str(), "yes" | "true" | "up" | "1"))
}

/// Whether `GresTypes` in `slurm.conf` lists `gpu`. False if the config cannot be read.
pub fn hands_out_gpus() -> bool {
    let types = last_value(&SLURM_CONF, "GresTypes").unwrap_or_default();
    types.split(',').any(|name| name.eq_ignore_ascii_case("gpu"))
}

/// Whether a generic resource (GRES) of this name stands for GPUs or for shares of GPUs.
pub fn is_gpu_resource(name: &str) -> bool {
    ["gpu", "shard", "mps"].iter().any(|known| name.eq_ignore_ascii_case(known))
}

/// Whether `gres.conf` has device files for a resource other than GPUs, such as network cards.
pub fn hands_out_other_devices() -> bool {
    let types = last_value(&SLURM_CONF, "GresTypes").unwrap_or("gpu");
    if types.split(',').all(is_gpu_resource) {
        return false;
    }
    lines_beside("gres.conf").iter().any(|line| {
        let has_files = ["File", "MultipleFiles"].iter().any(|key| field(line, key).is_some());
        has_files && field(line, "Name").is_some_and(|name| !is_gpu_resource(name))
    })
}

/// Returns the options that apply to the `slurmd` of one node, in lower case: the cluster's
/// `SlurmdParameters`, and the `Parameters` on the node's own `NodeName` line.
pub fn slurmd_parameters(node_name: &str) -> Vec<String> {
    let mut of_node = None;
    let mut by_default = None;
    for line in SLURM_CONF.iter() {
        let Some(nodes) = field(line, "NodeName") else { continue };
        if nodes.eq_ignore_ascii_case("DEFAULT") {
            by_default = field(line, "Parameters").or(by_default);
        } else if host_list::contains(nodes, node_name).unwrap_or(false) {
            of_node = field(line, "Parameters").or(by_default);
        }
    }
    let lists = last_value(&SLURM_CONF, "SlurmdParameters").into_iter().chain(of_node);
    lists.flat_map(|list| list.split(',')).map(str::to_lowercase).collect()
}

/// Returns the value of `key` in a line of several `Key=value` words.
fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    let mut pairs = line.split_whitespace().filter_map(|word| word.split_once('='));
    let (_, value) = pairs.find(|(name, _)| name.eq_ignore_ascii_case(key))?;
    Some(value.trim_matches('"'))
}

/// Returns the path of the list of SPANK plugins that goes with the given `slurm.conf`.
pub fn plugstack(slurm_conf: &Path) -> PathBuf {
    let name = value(slurm_conf, "PlugStackConfig").unwrap_or("plugstack.conf".into());
    slurm_conf.with_file_name(name)
}

/// Returns the last value that one of Slurm's config files gives `key`.
pub fn value(file: &Path, key: &str) -> Option<String> {
    if PATH.as_deref() == Some(file) {
        return last_value(&SLURM_CONF, key).map(str::to_owned);
    }
    last_value(&lines(file), key).map(str::to_owned)
}

fn last_value<'a>(lines: &'a [String], key: &str) -> Option<&'a str> {
    let mut pairs = lines.iter().filter_map(|line| line.split_once('='));
    let (_, value) = pairs.rfind(|(name, _)| name.trim().eq_ignore_ascii_case(key))?;
    Some(value.split_whitespace().next()?.trim_matches('"'))
}

/// Returns the lines of one of Slurm's config files, without comments and empty lines. Each
/// `Include` line is replaced by the lines of the files that it names.
pub fn lines(file: &Path) -> Vec<String> {
    lines_with_includes(file, MAX_INCLUDE_DEPTH)
}

fn lines_with_includes(file: &Path, depth_left: usize) -> Vec<String> {
    let text = read_text(file, FileKind::FROM_MANAGER).unwrap_or_default();
    let mut lines = Vec::new();
    for line in text.lines().map(|line| line.split('#').next().unwrap_or_default().trim()) {
        match line.split_once(char::is_whitespace) {
            Some((word, pattern)) if word.eq_ignore_ascii_case("include") && depth_left > 0 => {
                let pattern = file.with_file_name(pattern.trim());
                for included in
                    glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten()
                {
                    lines.extend(lines_with_includes(&included, depth_left - 1));
                }
            }
            _ if line.is_empty() => {}
            _ => lines.push(line.to_owned()),
        }
    }
    lines
}
