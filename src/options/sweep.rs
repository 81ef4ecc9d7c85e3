//! The flags that run a step many times or in the background, and one run's part of them.

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::io::{PipeWriter, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use steprun_sys::fork;

use super::GoAhead;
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
}

/// The one of a sweep's items that this process runs.
#[derive(Debug, Default)]
pub struct Item {
    pub index: u32,
    pub text: OsString,
    /// Its sweep's id. `None` on the nodes that `srun` has taken the item to.
    pub sweep: Option<String>,
    /// By `-J`.
    pub is_named: bool,
    /// It may have run before, and left output.
    pub is_repeat: bool,
    /// What there is to say of the plan is said for the first alone.
    pub is_first: bool,
}

impl Item {
    pub const TEXT: &str = "STEPRUN_ITEM";
    pub const INDEX: &str = "STEPRUN_ITEM_INDEX";

    pub fn variables(&self) -> [(&'static str, OsString); 2] {
        [(Self::TEXT, self.text.clone()), (Self::INDEX, self.index.to_string().into())]
    }

    pub fn from_variables() -> Option<Self> {
        let index = std::env::var(Self::INDEX).ok()?.parse().ok()?;
        Some(Self { index, text: std::env::var_os(Self::TEXT)?, ..Self::default() })
    }

    /// `word`, with the item for each `{}`.
    pub fn fill(&self, word: &OsStr) -> OsString {
        let (mut filled, mut rest) = (Vec::new(), word.as_bytes());
        while let Some(at) = memchr::memmem::find(rest, b"{}") {
            filled.extend(rest[..at].iter().chain(self.text.as_bytes()));
            rest = &rest[at + 2..];
        }
        filled.extend(rest);
        OsString::from_vec(filled)
    }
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
    /// Set in a detached step, and in the items of a detached sweep.
    go_ahead: Option<GoAhead>,
}

impl Listener {
    pub fn for_caller(pipe: PipeWriter, go_ahead: GoAhead) -> Self {
        Self { pipe: Some(pipe).into(), go_ahead: Some(go_ahead) }
    }

    /// In a fork: sends later news to `pipe`.
    pub fn redirect(&mut self, pipe: PipeWriter) {
        self.pipe = Some(pipe).into();
    }

    /// A start is the last news. Under `--async` this returns once the step's id has been printed,
    /// and ends the process if the caller was interrupted before that.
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
    }
}
