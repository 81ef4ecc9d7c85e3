//! Defines the planner's messages to the user: refusals, which say why a step did not start, and
//! notices about steps that do start. It also has functions that help to word both.

use std::fmt;

/// The most detail lines that a refusal prints. The rest are only counted.
const MAX_DETAILS: usize = 32;

/// Why a step was not started. It is displayed as a line for the cause, a line for each detail, and
/// a line for the remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The category of the refusal, which programs can test without parsing the text.
    pub kind: RefusalKind,
    /// What is wrong, in one line.
    pub cause: String,
    /// A line for each separate fault, or for each fact that explains the cause.
    pub details: Vec<String>,
    /// What the user can do to get the step started.
    pub remedy: Option<String>,
}

/// Defines [`RefusalKind`], and for each kind a constructor of [`Refusal`], from one table.
macro_rules! kinds {
    ($($kind:ident $constructor:ident $meaning:literal)*) => {
        /// The category of a refusal. In JSON it is the variant's name in snake case.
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
    Busy busy "Other steps hold what the step needs, and the step may not wait."
    BadLedger bad_ledger "The record of which step holds what cannot be read or written."
    Unconfined unconfined "Confinement is required or was planned, and cannot be set up."
    BadLauncher bad_launcher "The step cannot run across its nodes, or under its outer launcher."
    CannotStart cannot_start "A command, a file or a process could not be set up."
}

impl Refusal {
    /// Returns a refusal that has only a cause, with no details and no remedy.
    pub fn new(kind: RefusalKind, cause: impl Into<String>) -> Self {
        Self { kind, cause: cause.into(), details: Vec::new(), remedy: None }
    }

    /// Adds a line to the refusal's details.
    pub fn detail(mut self, detail: impl Into<String>) -> Self {
        self.details.push(detail.into());
        self
    }

    /// Sets the refusal's advice on what the user can do.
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
        if let Some(remedy) = &self.remedy {
            write!(f, "\n{}", printable(remedy))?;
        }
        Ok(())
    }
}

impl std::error::Error for Refusal {}

/// A one-line message about a step that does start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub level: Level,
    pub text: String,
}

/// How important a notice is, which decides when it is printed. The most important level sorts
/// first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// A notice that is always printed.
    Warning,
    /// A notice that is printed unless `--quiet` is given.
    Note,
    /// A notice that is printed only with `--verbose` or `--dry-run`.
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

/// Returns `text` with its control characters escaped, so that printing it cannot drive a terminal.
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

/// Returns a count with its noun in the singular or plural, such as `1 task` or `4 tasks`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Formats ascending numbers as the kernel formats CPU lists, such as `0-3,8`.
pub fn ranges(numbers: impl IntoIterator<Item = usize>) -> String {
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for number in numbers {
        match runs.last_mut() {
            Some((_, last)) if *last + 1 == number => *last = number,
            _ => runs.push((number, number)),
        }
    }
    let mut parts = Vec::with_capacity(runs.len());
    for (first, last) in runs {
        parts.push(if first == last { first.to_string() } else { format!("{first}-{last}") });
    }
    parts.join(",")
}

/// Names numbered things for a message, such as `GPU 2`, `GPUs 0-3` or `no GPU`. The numbers must
/// ascend.
pub fn named(noun: &str, numbers: impl IntoIterator<Item = usize>) -> String {
    let numbers: Vec<usize> = numbers.into_iter().collect();
    match numbers.len() {
        0 => format!("no {noun}"),
        1 => format!("{noun} {}", numbers[0]),
        _ => format!("{noun}s {}", ranges(numbers)),
    }
}
