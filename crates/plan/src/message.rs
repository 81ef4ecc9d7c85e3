//! Refusals and notices, and the phrases that they share.

use std::fmt;

/// How many details a refusal prints.
const MAX_DETAILS: usize = 32;

/// Why nothing was started. It prints as a line for its cause, each detail and its remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// What a program can go by.
    pub kind: RefusalKind,
    /// One line.
    pub cause: String,
    /// Each fault that was found.
    pub details: Vec<String>,
    /// What to do about it.
    pub remedy: Option<String>,
}

macro_rules! kinds {
    ($($kind:ident $constructor:ident $meaning:literal)*) => {
        /// Which sort of thing was wrong. It is serialised by its constructor's name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum RefusalKind { $(#[doc = $meaning] $kind,)* }

        impl Refusal {
            $(#[doc = $meaning]
            pub fn $constructor(cause: impl Into<String>) -> Self {
                Self::new(RefusalKind::$kind, cause)
            })*
        }
    };
}

kinds! {
    BadFlag bad_flag "A flag is unknown or malformed, or contradicts another."
    BadConfig bad_config "A config file cannot be read or trusted."
    Locked locked "The request would change a setting that the site has locked."
    BadNode bad_node "The node cannot be read, or a GPU that the step needs cannot be used."
    BadJob bad_job "The allocation is malformed, missing or not what the kernel gives."
    GpusUnstated gpus_unstated "The site requires a step to say which GPUs it wants."
    BadGpuBinding bad_gpu_binding "A GPU binding does not fit the step."
    BadCpuBinding bad_cpu_binding "A CPU or memory binding does not fit the step."
    NoFit no_fit "The request would not fit even an idle job."
    Busy busy "Other steps hold what it needs, and it cannot wait."
    BadLedger bad_ledger "Holds cannot be read or recorded."
    Unconfined unconfined "Confinement is required or was planned, and cannot be had."
    BadLauncher bad_launcher "The step cannot run across its nodes, or under its outer launcher."
    CannotStart cannot_start "A command, a file or a process could not be set up."
}

impl Refusal {
    /// With no detail and no remedy.
    pub fn new(kind: RefusalKind, cause: impl Into<String>) -> Self {
        Self { kind, cause: cause.into(), details: Vec::new(), remedy: None }
    }

    /// Adds a fault.
    pub fn detail(mut self, detail: impl Into<String>) -> Self {
        self.details.push(detail.into());
        self
    }

    /// Sets what to do.
    pub fn remedy(mut self, remedy: impl Into<String>) -> Self {
        self.remedy = Some(remedy.into());
        self
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.cause))?;
        for detail in self.details.iter().take(MAX_DETAILS) {
            write!(f, "\n{}", printable(detail))?;
        }
        if self.details.len() > MAX_DETAILS {
            write!(f, "\nand {} more", self.details.len() - MAX_DETAILS)?;
        }
        self.remedy.iter().try_for_each(|remedy| write!(f, "\n{}", printable(remedy)))
    }
}

impl std::error::Error for Refusal {}

/// One line about a step that goes ahead.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub level: Level,
    pub text: String,
}

/// How much a notice matters, the most first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Always printed.
    Warning,
    /// Silenced by `--quiet`.
    Note,
    /// Printed with `--verbose` and `--dry-run`.
    Detail,
}

impl Notice {
    pub fn warning(text: impl Into<String>) -> Self {
        Self { level: Level::Warning, text: text.into() }
    }

    pub fn note(text: impl Into<String>) -> Self {
        Self { level: Level::Note, text: text.into() }
    }

    pub fn detail(text: impl Into<String>) -> Self {
        Self { level: Level::Detail, text: text.into() }
    }
}

/// `text` with its control characters spelled out, so that it cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders_text {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// `1 task`, `4 tasks`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Ascending numbers as the kernel writes CPU lists: `0-3,8`.
pub fn ranges(numbers: impl IntoIterator<Item = usize>) -> String {
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for number in numbers {
        match runs.last_mut() {
            Some((_, last)) if *last + 1 == number => *last = number,
            _ => runs.push((number, number)),
        }
    }
    let spell = |&(first, last): &(usize, usize)| {
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    };
    runs.iter().map(spell).collect::<Vec<_>>().join(",")
}

/// `GPU 2`, `GPUs 0-3`, `no GPU`.
pub fn named(noun: &str, numbers: impl IntoIterator<Item = usize>) -> String {
    let numbers: Vec<usize> = numbers.into_iter().collect();
    match numbers.len() {
        0 => format!("no {noun}"),
        1 => format!("{noun} {}", numbers[0]),
        _ => format!("{noun}s {}", ranges(numbers)),
    }
}
