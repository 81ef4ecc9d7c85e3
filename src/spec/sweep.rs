//! The flags that run a step many times, or in the background.

use std::path::PathBuf;

/// The flags that need the terminal, a descriptor or the process that steprun was started with. A
/// sweep's item and a detached step have none of those.
const ATTACHED: [&str; 3] = ["pty", "per_rank", "status_fd"];

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Sweeps and detached steps")]
#[command(group = clap::ArgGroup::new("items").multiple(true).conflicts_with_all(ATTACHED))]
pub struct SweepFlags {
    /// Run the command for each of these numbers, such as 1-40 or 0,8-20:4, with {} standing for the
    /// number; %N at the end runs at most N at once
    #[arg(long, value_name = "INDICES", group = "items")]
    pub array: Option<String>,
    /// Run the command for each line of FILE (- is standard input), with {} standing for the line;
    /// with no command, run each line as a shell command
    #[arg(long, value_name = "FILE", group = "items")]
    pub each_line: Option<PathBuf>,
    /// Run the command for each value, as in lr=0.1,0.01 or seed=1-3, with {NAME} standing for the
    /// value; several of these flags give every combination
    #[arg(long, value_name = "NAME=VALUES", group = "items", conflicts_with = "each_line")]
    pub param: Vec<String>,
    /// Run the command for each row of this CSV file, with {NAME} standing for the value in the
    /// column whose header is NAME
    #[arg(long, value_name = "FILE", group = "items", conflicts_with = "each_line")]
    pub param_file: Option<PathBuf>,
    /// Leave all braces in the command alone, and mark the item with TEXT instead; with @@, write @@
    /// for {} and @@lr@@ for {lr}
    #[arg(long, value_name = "TEXT", requires = "items", value_parser = parse_placeholder)]
    pub placeholder: Option<String>,
    /// If an item of the sweep fails, run the item again up to N more times
    #[arg(long, value_name = "N", requires = "items")]
    pub retries: Option<u16>,
    /// Record in FILE how each item of the sweep has ended, as a line of JSON
    #[arg(long, value_name = "FILE", requires = "items")]
    pub joblog: Option<PathBuf>,
    /// Run only the items that have not succeeded according to the file of --joblog
    #[arg(long, requires = "joblog")]
    pub resume: bool,
    /// Whether `--each-line` was given with no command, so that each line is a shell command.
    #[arg(skip)]
    pub lines_are_commands: bool,
    /// Whether the user typed `-K`, which ends a sweep at its first failed item. A site's
    /// `SLURM_KILL_BAD_EXIT` is meant only for the tasks within a step, and does not set this.
    #[arg(skip)]
    pub ends_on_failure: bool,
    /// Check the request, print the step's id, and go on in the background
    #[arg(long = "async", conflicts_with_all = ATTACHED)]
    pub detach: bool,
}

impl SweepFlags {
    pub fn is_sweep(&self) -> bool {
        self.array.is_some() || self.each_line.is_some() || self.is_grid()
    }

    pub fn is_grid(&self) -> bool {
        !self.param.is_empty() || self.param_file.is_some()
    }
}

fn parse_placeholder(text: &str) -> Result<String, &'static str> {
    if text.is_empty() {
        return Err("it is empty; name a mark, such as @@");
    }
    Ok(text.into())
}
