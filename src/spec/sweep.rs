//! The flags that run a step many times or in the background, and one run's part of them.

use std::cell::RefCell;
use std::ffi::OsString;
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use steprun_plan::node::NodeIndex;
use steprun_sys::fork;

use super::GoAhead;
use crate::exec::launch::placeholder::Placeholder;
use crate::exec::launch::targets::{ITEM_INDEX_VARIABLE, SWEEP_VARIABLE};
use crate::exit;

/// These need the terminal, a descriptor or the process that steprun was started with.
const ATTACHED: [&str; 3] = ["pty", "per_rank", "status_fd"];

#[derive(Debug, Default, clap::Args)]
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

/// One try of one of a sweep's items.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Item {
    pub index: u32,
    pub text: OsString,
    /// 1 for the first try.
    pub attempt: u32,
    /// The sweep's id in this node's ledger. `None` on the nodes that `srun` has taken an item of
    /// several nodes to.
    pub sweep: Option<String>,
    /// The id of the Slurm step that this node's items share, if they have one.
    pub slurm_step: Option<String>,
    /// What `%A` stands for.
    pub array_id: String,
    /// The GPUs of this node on which earlier tries failed.
    pub failed_gpus: Vec<NodeIndex>,
    /// Notes about the plan are printed for the sweep's first item alone.
    pub is_first: bool,
    /// The step's name was given by `-J`.
    pub is_named: bool,
    /// The item's text chooses the program, the directory or a file, so a fault in one of those
    /// says nothing about the other items.
    pub has_own_paths: bool,
}

impl Item {
    const TEXT: &str = "STEPRUN_ITEM";
    const ATTEMPT: &str = "STEPRUN_ITEM_ATTEMPT";

    pub fn variables(&self) -> [(&'static str, OsString); 4] {
        [
            (Self::TEXT, self.text.clone()),
            (ITEM_INDEX_VARIABLE, self.index.to_string().into()),
            (Self::ATTEMPT, self.attempt.to_string().into()),
            (SWEEP_VARIABLE, self.array_id.clone().into()),
        ]
    }

    pub fn from_variables() -> Option<Self> {
        Some(Self {
            index: std::env::var(ITEM_INDEX_VARIABLE).ok()?.parse().ok()?,
            text: std::env::var_os(Self::TEXT)?,
            attempt: std::env::var(Self::ATTEMPT).ok()?.parse().ok()?,
            array_id: std::env::var(SWEEP_VARIABLE).ok()?,
            ..Self::default()
        })
    }
}

/// What an item's launcher or keeper tells its sweep of how it ends, beyond the exit status.
#[derive(Serialize, Deserialize)]
pub enum Remark {
    Cancelled,
    KilledLeftovers,
    FailedOn(Vec<NodeIndex>),
}

/// A step tells the process that forked it when it is queued, and when it is let in.
#[derive(Serialize, Deserialize)]
pub struct News {
    pub job: Option<String>,
    pub step: String,
    /// `None` while it waits.
    pub start: Option<Start>,
}

#[derive(Serialize, Deserialize)]
pub enum Start {
    Here {
        holds: bool,
        tasks: usize,
    },
    /// On several nodes. It has no id here, and nothing says when it is let in.
    BySrun,
}

/// A sweep, or the `--async` that is waiting to print an id.
#[derive(Debug, Default)]
pub struct Listener {
    pipe: RefCell<Option<PipeWriter>>,
    /// Set in a detached step.
    go_ahead: Option<GoAhead>,
    /// Set in an item of a sweep.
    runner: Option<RunnerPipes>,
}

/// An item's other pipes to the process that runs its sweep on this node.
#[derive(Debug)]
struct RunnerPipes {
    /// The item starts once it has read a byte here.
    permission: PipeReader,
    /// All the items share this pipe, so each line names the item's launcher.
    remarks: PipeWriter,
    launcher: u32,
}

impl Listener {
    pub fn for_caller(pipe: PipeWriter, go_ahead: GoAhead) -> Self {
        Self { pipe: Some(pipe).into(), go_ahead: Some(go_ahead), runner: None }
    }

    /// For the launcher of a sweep's item.
    pub fn of_item(news: PipeWriter, permission: PipeReader, remarks: PipeWriter) -> Self {
        let runner = RunnerPipes { permission, remarks, launcher: std::process::id() };
        Self { pipe: Some(news).into(), go_ahead: None, runner: Some(runner) }
    }

    /// Does nothing unless this step is an item of a sweep.
    pub fn remark(&self, remark: &Remark) {
        if let Some(runner) = &self.runner
            && let Ok(line) = serde_json::to_string(&(runner.launcher, remark))
        {
            let _ = (&runner.remarks).write_all((line + "\n").as_bytes());
        }
    }

    /// A start is the last news. Under `--async` this returns once the step's id has been printed,
    /// and ends the process if the caller was interrupted before that. Likewise an item's start waits
    /// for its sweep's permission, and the process ends if the sweep withdraws the item.
    pub fn tell(&self, news: &News) {
        let mut pipe = self.pipe.borrow_mut();
        if let Some((pipe, line)) = pipe.as_mut().zip(serde_json::to_string(news).ok()) {
            let _ = pipe.write_all((line + "\n").as_bytes());
        }
        if news.start.is_some() {
            *pipe = None;
        }
        if self.go_ahead.as_ref().is_some_and(|go_ahead| !go_ahead.wait()) {
            fork::exit_now(exit::for_signal(libc::SIGINT));
        }
        if let Some(runner) = &self.runner
            && news.start.is_some()
            && (&runner.permission).read_exact(&mut [0]).is_err()
        {
            fork::exit_now(exit::for_signal(libc::SIGTERM));
        }
    }
}
