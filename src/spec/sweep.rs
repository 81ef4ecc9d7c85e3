//! The flags that run a step many times, or in the background.

use std::path::PathBuf;

use super::placeholder::Placeholder;

/// The flags that need the terminal, a descriptor or the process that steprun was started with. A
/// sweep's item and a detached step have none of those.
const ATTACHED: [&str; 3] = ["pty", "per_rank", "status_fd"];

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Sweeps and detached steps")]
#[command(group = clap::ArgGroup::new("items").multiple(true).conflicts_with_all(ATTACHED))]
pub struct SweepFlags {
    /// Run the step for each index, as in 1-40 or 0,8-20:4; %N runs at most N at once
    #[arg(long, value_name = "INDICES", group = "items")]
    pub array: Option<String>,
    /// Run the step for each line of FILE (- is standard input); --array then picks lines
    #[arg(long, value_name = "FILE", group = "items")]
    pub each_line: Option<PathBuf>,
    /// The mark that stands for the item, in place of {}; all braces are then left alone
    #[arg(long, value_name = "TEXT", requires = "items")]
    pub placeholder: Option<Placeholder>,
    /// Try an item that fails up to N more times
    #[arg(long, value_name = "N", requires = "items")]
    pub retries: Option<u16>,
    /// Record each item's end in FILE, as a line of JSON
    #[arg(long, value_name = "FILE", requires = "items")]
    pub joblog: Option<PathBuf>,
    /// Run only the items that have not succeeded in --joblog
    #[arg(long, requires = "joblog")]
    pub resume: bool,
    /// Check the request, print the step's id, and go on in the background
    #[arg(long = "async", conflicts_with_all = ATTACHED)]
    pub detach: bool,
}

impl SweepFlags {
    pub fn is_sweep(&self) -> bool {
        self.array.is_some() || self.each_line.is_some()
    }

    pub fn placeholder(&self) -> Placeholder {
        self.placeholder.clone().unwrap_or_default()
    }
}
