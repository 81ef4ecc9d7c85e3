//! The few things that we read of Slurm's own config files.

use std::path::{Path, PathBuf};

use crate::brackets;
use crate::input::{FileKind, read_text};

/// Where packages, a build from source and a configless `slurmd` keep them.
const DIRECTORIES: [&str; 4] =
    ["/etc/slurm", "/run/slurm/conf", "/usr/local/etc", "/etc/slurm-llnl"];

/// How deep `include` lines are followed.
const MAX_DEPTH: usize = 8;

/// `slurm.conf`, if this host has one.
pub fn find() -> Option<PathBuf> {
    let usual = DIRECTORIES.map(|directory| Path::new(directory).join("slurm.conf"));
    std::env::var_os("SLURM_CONF")
        .map(PathBuf::from)
        .into_iter()
        .chain(usual)
        .find(|it| it.is_file())
}

/// Whether a task can open only its step's GPUs. False if that cannot be told.
pub fn constrains_devices() -> bool {
    let Some(main) = find() else { return false };
    value(&main, "TaskPlugin").is_some_and(|plugins| plugins.contains("cgroup"))
        && value(&main.with_file_name("cgroup.conf"), "ConstrainDevices").is_some_and(is_yes)
}

/// How Slurm limits a step's memory.
pub struct MemoryLimit {
    /// `AllowedRAMSpace` lets a step use more than it asked for.
    pub has_allowance: bool,
    /// The limit is on memory and swap together.
    pub covers_swap: bool,
}

/// `None` if Slurm does not limit a step's memory, or if that cannot be told.
pub fn memory_limit() -> Option<MemoryLimit> {
    let main = find()?;
    let of_slurm = lines(&main);
    let of_cgroups = lines(&main.with_file_name("cgroup.conf"));
    let counts_memory = last_value(&of_slurm, "SelectTypeParameters")
        .is_some_and(|parameters| parameters.to_lowercase().contains("memory"));
    let is_limited = counts_memory
        && last_value(&of_slurm, "TaskPlugin")?.contains("cgroup")
        && is_yes(last_value(&of_cgroups, "ConstrainRAMSpace")?);
    let is_above = |key, percent: f64| {
        last_value(&of_cgroups, key).and_then(|text| text.parse().ok()) > Some(percent)
    };
    is_limited.then(|| MemoryLimit {
        has_allowance: is_above("AllowedRAMSpace", 100.0),
        covers_swap: last_value(&of_cgroups, "ConstrainSwapSpace").is_some_and(is_yes)
            && !is_above("AllowedSwapSpace", 0.0),
    })
}

fn is_yes(text: String) -> bool {
    ["yes", "true", "up", "1"].contains(&&*text.to_lowercase())
}

/// Whether `GresTypes` has GPUs. False if that cannot be told.
pub fn hands_out_gpus() -> bool {
    let types = find().and_then(|main| value(&main, "GresTypes")).unwrap_or_default();
    types.split(',').any(|name| name.eq_ignore_ascii_case("gpu"))
}

/// The words of `SlurmdParameters`, and of `Parameters` on the line of the node `name`, in lower case.
pub fn slurmd_parameters(name: &str) -> Vec<String> {
    let Some(main) = find() else { return Vec::new() };
    let lines = lines(&main);
    let mut of_node = None;
    let mut by_default = None;
    for line in &lines {
        let Some(nodes) = field(line, "NodeName") else { continue };
        if nodes.eq_ignore_ascii_case("DEFAULT") {
            by_default = field(line, "Parameters").or(by_default);
        } else if brackets::contains(nodes, name).unwrap_or(false) {
            of_node = field(line, "Parameters").or(by_default);
        }
    }
    let of_cluster = last_value(&lines, "SlurmdParameters");
    let lists = of_cluster.as_deref().into_iter().chain(of_node);
    lists.flat_map(|list| list.split(',')).map(str::to_lowercase).collect()
}

/// The value of `key` in a line of several `Key=value` words.
fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    let mut pairs = line.split_whitespace().filter_map(|word| word.split_once('='));
    pairs.find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value.trim_matches('"'))
}

/// The list of plugins that goes with `slurm.conf`.
pub fn plugstack(main: &Path) -> PathBuf {
    main.with_file_name(value(main, "PlugStackConfig").unwrap_or("plugstack.conf".into()))
}

/// The last that `file` gives `key`.
pub fn value(file: &Path, key: &str) -> Option<String> {
    last_value(&lines(file), key)
}

fn last_value(lines: &[String], key: &str) -> Option<String> {
    let mut pairs = lines.iter().filter_map(|line| line.split_once('='));
    let (_, value) = pairs.rfind(|(name, _)| name.trim().eq_ignore_ascii_case(key))?;
    Some(value.split_whitespace().next()?.trim_matches('"').into())
}

/// Without comments, and with those of the files that it includes. None of a file that is missing.
pub fn lines(file: &Path) -> Vec<String> {
    included(file, MAX_DEPTH)
}

fn included(file: &Path, depth: usize) -> Vec<String> {
    let text = read_text(file, FileKind::FROM_MANAGER).unwrap_or_default();
    let mut lines = Vec::new();
    for line in text.lines().map(|line| line.split('#').next().unwrap_or_default().trim()) {
        match line.split_once(char::is_whitespace) {
            Some((word, pattern)) if word.eq_ignore_ascii_case("include") && depth > 0 => {
                let pattern = file.with_file_name(pattern.trim());
                let files = glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten();
                lines.extend(files.flat_map(|file| included(&file, depth - 1)));
            }
            _ if line.is_empty() => {}
            _ => lines.push(line.to_owned()),
        }
    }
    lines
}
