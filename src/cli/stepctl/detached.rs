//! `stepctl wait` and `stepctl logs`, for steps that were started with `--async`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::unistd::geteuid;
use serde_json::json;
use steprun_plan::message::Notice;

use super::{JobFlags, JobSteps, LOGGER, print_json};
use crate::exec::launch::program::Program;
use crate::modes::detach::batch;
use crate::modes::detach::find::{self, DetachedStep};
use crate::modes::detach::folder::Ending;
use crate::step::lookup::{self, Candidate};

/// How long `stepctl logs --follow` sleeps before it looks for more output.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

/// Returns the detached steps that each id or name in `words` stands for.
fn find_steps(job: &JobSteps, words: &[String]) -> Result<Vec<Vec<DetachedStep>>> {
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let remedy = if job.id.is_none() && has_resource_manager() {
        "give the id that steprun printed, or the name; from outside a job, add --job"
    } else {
        "give the id or the name of your own step, as `stepctl steps` or `stepctl usage` shows it"
    };
    find::each(job.id.as_deref(), &words, &job.ledger, &job.node, remedy)
}

/// Whether the command with which a resource manager takes jobs is installed.
fn has_resource_manager() -> bool {
    let search_path = std::env::var_os("PATH");
    ["sbatch", "qsub", "bsub", "flux", "condor_submit"]
        .into_iter()
        .any(|name| Program::find(&[name.into()], search_path.as_deref()).is_ok())
}

/// Wait for detached steps, and exit with their highest status
#[derive(clap::Args)]
pub struct Wait {
    /// The id that steprun printed, or the step's name
    #[arg(value_name = "STEP", required = true)]
    steps: Vec<String>,
    #[command(flatten)]
    flags: JobFlags,
}

impl Wait {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let job = self.flags.find()?;
        let mut steps = Vec::new();
        for (word, found) in self.steps.iter().zip(find_steps(&job, &self.steps)?) {
            steps.extend(batch::of(job.id.as_deref(), word, found)?);
        }
        let mut highest_status = 0;
        let mut ends = Vec::new();
        for step in steps {
            let id = &step.id;
            let ending = step.folder.wait()?;
            if ending == Ending::Lost {
                LOGGER.say(&Notice::warning(format!(
                    "step {id} is lost: a reboot ended it, or it was killed with its session or \
                     its job; `stepctl rerun {id}` starts it again"
                )));
            }
            let status = ending.status();
            // A script reads the exit status, but a person at a terminal does not see it.
            if status != 0 && ending != Ending::Lost && io::stderr().is_terminal() {
                LOGGER.say(&Notice::note(format!(
                    "step {id} ended with status {status}; `stepctl logs {id}` shows its output"
                )));
            }
            highest_status = highest_status.max(status);
            ends.push(json!({"id": id, "status": status, "lost": ending == Ending::Lost}));
        }
        if self.flags.common.json {
            print_json(out, &json!({"version": 1, "steps": ends}))?;
        }
        Ok(highest_status)
    }
}

/// Print the output of a step or sweep that was started with --async
#[derive(clap::Args)]
#[command(mut_arg("json", |flag| flag.hide(true).conflicts_with("step")))]
pub struct Logs {
    /// Keep printing new output until the step has ended
    #[arg(short, long)]
    follow: bool,
    /// Of a sweep's output, print only the lines of the item with this index
    #[arg(long, value_name = "INDEX")]
    item: Option<u32>,
    /// The id that steprun printed, or the step's name
    #[arg(value_name = "STEP")]
    step: String,
    #[command(flatten)]
    flags: JobFlags,
}

impl Logs {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let steps = find_steps(&self.flags.find()?, std::slice::from_ref(&self.step))?.concat();
        let step = lookup::one(&self.step, geteuid().as_raw(), &steps)?.unwrap_or(&steps[0]);
        let path = step.folder.output();
        let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut output = BufReader::new(file);
        let mut item_filter = self.item.map(ItemFilter::new);
        loop {
            // Whether the step has ended is checked before its output is read, so that the last
            // output is not missed.
            let is_last_copy = !self.follow || step.has_ended();
            if let Some(filter) = &mut item_filter {
                filter.copy(&mut output, out, is_last_copy)?;
            } else {
                io::copy(&mut output, out)?;
            }
            if is_last_copy {
                return Ok(0);
            }
            out.flush()?;
            std::thread::sleep(FOLLOW_INTERVAL);
        }
    }
}

/// Picks one item's lines out of a detached sweep's output. Each line of item 3 starts with `[3]`,
/// or in a grid with the item's values too, as in `[3 lr=0.1]`.
struct ItemFilter {
    labels: [String; 2],
    /// The start of a line of a sweep's output, whose end the sweep has not written yet.
    line: Vec<u8>,
}

impl ItemFilter {
    fn new(index: u32) -> Self {
        Self { labels: [format!("[{index}]"), format!("[{index} ")], line: Vec::new() }
    }

    /// Copies the output lines of the chosen item of a sweep. A last line with no newline is kept
    /// back unless `is_last_copy`.
    fn copy(
        &mut self,
        output: &mut impl BufRead,
        out: &mut dyn Write,
        is_last_copy: bool,
    ) -> io::Result<()> {
        loop {
            output.read_until(b'\n', &mut self.line)?;
            let is_whole = self.line.ends_with(b"\n");
            if is_whole || is_last_copy {
                if self.labels.iter().any(|label| self.line.starts_with(label.as_bytes())) {
                    out.write_all(&self.line)?;
                }
                self.line.clear();
            }
            if !is_whole {
                return Ok(());
            }
        }
    }
}
