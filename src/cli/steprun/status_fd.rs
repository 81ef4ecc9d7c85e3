//! `--status-fd`: what becomes of a step, as one JSON object a line, for the program that called steprun.

use std::fs::File;
use std::io::Write;
use std::os::fd::RawFd;

use serde_json::{Value, json};
use steprun_plan::message::Refusal;
use steprun_plan::{Allocation, Plan};
use steprun_sys::descriptor;

use crate::step::observer::{Observer, TaskEnd};
use crate::{exit, render};

const FORMAT_VERSION: u32 = 1;

/// The descriptor of `--status-fd`. Events are dropped if the flag was not given, or once the
/// descriptor's reader has gone.
#[derive(Default)]
pub struct StatusStream(Option<File>);

impl StatusStream {
    /// Takes over the descriptor `number`, so that no task inherits it.
    pub fn claim(number: Option<RawFd>) -> Result<Self, Refusal> {
        let Some(number) = number else { return Ok(Self(None)) };
        // `--status-fd` must name a descriptor that steprun inherited, not one that it has opened
        // itself.
        if descriptor::is_passed_on(number)
            && let Ok(file) = descriptor::claim(number)
            && descriptor::is_writable(&file)
        {
            return Ok(Self(Some(file)));
        }
        Err(Refusal::bad_flag(format!("--status-fd={number} is not open for writing"))
            .remedy(format!("open it, as with {number}>status.json")))
    }

    /// Writes the last event of `--status-fd`, which has steprun's exit status.
    pub fn end(&self, status: u8) {
        self.send("end", || json!({"status": status}));
    }

    fn send(&self, event: &str, fields: impl FnOnce() -> Value) {
        let Some(mut file) = self.0.as_ref() else { return };
        let mut line = fields();
        line["version"] = FORMAT_VERSION.into();
        line["event"] = event.into();
        let _ = file.write_all(format!("{line}\n").as_bytes());
    }
}

impl Observer for StatusStream {
    fn admitted(&self, job: &Allocation, step_id: &str, plan: &Plan) {
        self.send("plan", || json!({"step": step_id, "plan": render::plan::json(job, plan)}));
    }

    fn task_ended(&self, task: &TaskEnd) {
        self.send("task", || json!(task));
    }

    fn error(&self, error: &anyhow::Error) {
        self.send(
            "error",
            || json!({"kind": exit::kind_of(error), "message": format!("{error:#}")}),
        );
    }
}
