//! `--status-fd`: what becomes of a step, as one JSON object a line, for the program that called us.

use std::fs::File;
use std::io::Write;
use std::os::fd::RawFd;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use steprun_plan::{Allocation, Plan};
use steprun_sys::descriptor;
use steprun_sys::process::End;

use crate::exec::supervise::tasks::Outcome;

/// Does nothing if there is no descriptor, or once its reader has gone.
#[derive(Default)]
pub struct StatusStream(Option<File>);

impl StatusStream {
    pub fn claim(number: Option<RawFd>) -> Result<Self> {
        let Some(number) = number else { return Ok(Self(None)) };
        let remedy = || {
            format!(
                "--status-fd={number} is not open for writing\nopen it, as with {number}>status.json"
            )
        };
        // One of our own may have the number.
        ensure!(descriptor::is_passed_on(number), remedy());
        let file = descriptor::claim(number).ok().with_context(remedy)?;
        ensure!(descriptor::is_writable(&file), remedy());
        Ok(Self(Some(file)))
    }

    pub fn plan(&self, step_id: &str, allocation: &Allocation, plan: &Plan) {
        self.send("plan", || json!({"step": step_id, "plan": super::plan::json(allocation, plan)}));
    }

    pub fn tasks(&self, outcome: &Outcome, first_rank: usize) {
        for (rank, task) in (first_rank..).zip(&outcome.tasks) {
            let signal = if let End::Killed(signal) = task.end { Some(signal) } else { None };
            self.send("task", || {
                json!({"rank": rank, "status": task.status(), "signal": signal,
                       "ended_by_steprun": task.by_us, "out_of_memory": task.out_of_memory})
            });
        }
    }

    pub fn error(&self, error: &anyhow::Error) {
        self.send(
            "error",
            || json!({"kind": crate::exit::kind_of(error), "message": format!("{error:#}")}),
        );
    }

    pub fn end(&self, status: u8) {
        self.send("end", || json!({"status": status}));
    }

    fn send(&self, event: &str, fields: impl FnOnce() -> Value) {
        if let Some(mut file) = self.0.as_ref() {
            let mut line = fields();
            (line["version"], line["event"]) = (1.into(), event.into());
            let _ = file.write_all(format!("{line}\n").as_bytes());
        }
    }
}
