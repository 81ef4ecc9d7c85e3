//! The processes above this one, and their children, as far as `/proc` shows them.

use std::fs;

use crate::units::CpuSet;

pub struct Process {
    id: u32,
    parent: u32,
    pub program: String,
}

/// Nearest first. A fuzzer has none, wherever it runs.
pub fn ancestors() -> impl Iterator<Item = Process> {
    let parent = std::os::unix::process::parent_id();
    let parent = if cfg!(fuzzing) { None } else { Process::with_id(parent) };
    std::iter::successors(parent, |process| Process::with_id(process.parent))
}

impl Process {
    fn with_id(id: u32) -> Option<Self> {
        // "12 (a name) S 11 ...", where the name may itself hold parentheses.
        let stat = lossy_text(&format!("/proc/{id}/stat"))?;
        let (program, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        let parent = rest.split_whitespace().nth(1)?.parse().ok()?;
        Some(Self { id, parent, program: program.to_owned() })
    }

    pub fn affinity(&self) -> Option<CpuSet> {
        let status = lossy_text(&format!("/proc/{}/status", self.id))?;
        status.lines().rev().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?.parse().ok()
    }

    pub fn children(&self) -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        ids.filter_map(Self::with_id).filter(|process| process.parent == self.id)
    }

    /// The variables that it started with, each ended by a NUL.
    pub fn environment(&self) -> Option<String> {
        lossy_text(&format!("/proc/{}/environ", self.id))
    }

    /// What `ps` shows.
    pub fn title(&self) -> Option<String> {
        lossy_text(&format!("/proc/{}/cmdline", self.id))
    }
}

fn lossy_text(path: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}
