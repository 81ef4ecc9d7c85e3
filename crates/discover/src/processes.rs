//! The processes above this one, and their children, as far as `/proc` shows them.

use std::fs;

use steprun_plan::units::CpuSet;

pub struct Process {
    pub id: u32,
    parent: u32,
    pub program: String,
}

/// The high bits of a limit that is a [`container_tag`].
const CONTAINER_TAG: u64 = 0x57e9;

/// The `RLIMIT_RTTIME` by which a container's processes name their step's launcher. They do not
/// descend from it, and a limit is inherited, survives `env -i`, and can be read by any user. As a
/// limit on real-time CPU time, the value is three years.
pub fn container_tag(launcher: u32) -> u64 {
    CONTAINER_TAG << 32 | u64::from(launcher)
}

/// Nearest first. A fuzzer has none, wherever it runs.
pub fn ancestors() -> impl Iterator<Item = Process> {
    let parent = std::os::unix::process::parent_id();
    let parent = if cfg!(fuzzing) { None } else { Process::with_id(parent) };
    parent.into_iter().flat_map(Process::line)
}

impl Process {
    pub fn with_id(id: u32) -> Option<Self> {
        // "12 (a name) S 11 ...", where the name may itself hold parentheses.
        let stat = lossy_text(&format!("/proc/{id}/stat"))?;
        let (program, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        let parent = rest.split_whitespace().nth(1)?.parse().ok()?;
        Some(Self { id, parent, program: program.to_owned() })
    }

    /// Itself, and then its ancestors.
    pub fn line(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |process| Self::with_id(process.parent))
    }

    /// Some daemons add a suffix: `flux-broker-0`.
    pub fn runs(&self, program: &str) -> bool {
        self.program
            .strip_prefix(program)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
    }

    pub fn affinity(&self) -> Option<CpuSet> {
        self.status("Cpus_allowed_list:")?.parse().ok()
    }

    pub fn real_uid(&self) -> Option<u32> {
        self.status("Uid:")?.split_whitespace().next()?.parse().ok()
    }

    /// The capabilities that it could ever have, as a mask.
    pub fn capability_bound(&self) -> Option<u64> {
        u64::from_str_radix(&self.status("CapBnd:")?, 16).ok()
    }

    pub fn parent(&self) -> Option<Self> {
        Self::with_id(self.parent)
    }

    /// Whether it has a handler for the signal.
    pub fn catches(&self, signal: i32) -> bool {
        let mask = self.status("SigCgt:").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
    }

    /// From the last line with that key: the process's own name comes first, and could imitate it.
    fn status(&self, key: &str) -> Option<String> {
        let status = lossy_text(&format!("/proc/{}/status", self.id))?;
        Some(status.lines().rev().find_map(|line| line.strip_prefix(key))?.trim().to_owned())
    }

    /// The children of its first thread, without a search of `/proc`.
    pub fn listed_children(&self) -> Vec<Self> {
        let ids = lossy_text(&format!("/proc/{0}/task/{0}/children", self.id)).unwrap_or_default();
        ids.split_whitespace().filter_map(|id| Self::with_id(id.parse().ok()?)).collect()
    }

    pub fn children(&self) -> impl Iterator<Item = Self> {
        Self::all().filter(|process| process.parent == self.id)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        ids.filter_map(Self::with_id)
    }

    /// For a process in a step's container, the id of the step's launcher. See [`container_tag`].
    pub fn container_launcher(&self) -> Option<u32> {
        let limits = lossy_text(&format!("/proc/{}/limits", self.id))?;
        let (_, figures) = limits.split_once("Max realtime timeout")?;
        let limit: u64 = figures.split_whitespace().next()?.parse().ok()?;
        (limit >> 32 == CONTAINER_TAG).then_some(limit as u32)
    }

    /// Whether the process descends from `keeper`, or is in a container that a daemon has started
    /// for the keeper's step or for a step inside that one.
    pub fn is_of_step(self, keeper: u32) -> bool {
        let launcher = self.container_launcher();
        let is_beneath = |process: Self| process.line().any(|it| it.id == keeper);
        is_beneath(self)
            || launcher.is_some_and(|launcher| {
                Self::with_id(keeper).is_some_and(|keeper| keeper.parent == launcher)
                    || Self::with_id(launcher).is_some_and(is_beneath)
            })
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
