//! How an item's processes tell the sweep's runner what becomes of the item.

use std::cell::RefCell;
use std::io::{PipeReader, PipeWriter, Read, Write};

use serde::{Deserialize, Serialize};
use steprun_plan::node::NodeIndex;
use steprun_plan::{Allocation, Plan};
use steprun_sys::fork;

use crate::exit;
use crate::step::observer::Observer;

/// How far an item's admission has come.
#[derive(Serialize, Deserialize)]
pub enum Progress {
    Queued,
    Admitted {
        step: String,
        holds: bool,
        tasks: usize,
    },
    /// The item has several nodes, and `srun` will start it. It has no id on this node.
    LeavingForSrun,
}

/// What an item's launcher or keeper tells its sweep of how the item ends, beyond the exit status.
#[derive(Serialize, Deserialize)]
pub enum Remark {
    Cancelled,
    KilledLeftovers,
    FailedOn(Vec<NodeIndex>),
}

/// The observer of an item: its pipes to the process that runs the sweep on this node.
pub struct RunnerPipes {
    /// The pipe for [`Progress`]. It is closed once the item has been admitted.
    pub progress: RefCell<Option<PipeWriter>>,
    /// The item starts once it has read a byte from this pipe.
    pub permission: PipeReader,
    /// The pipe for [`Remark`]s. All the items share it, so each line names the item's launcher.
    pub remarks: PipeWriter,
    pub launcher: u32,
}

impl RunnerPipes {
    fn send(&self, progress: &Progress) {
        if let Some(pipe) = &*self.progress.borrow() {
            write_line(pipe, progress);
        }
    }

    /// Waits until the sweep lets the item start. Exits if the sweep withdraws the item instead.
    fn wait_for_permission(&self) {
        self.progress.take();
        if (&self.permission).read_exact(&mut [0]).is_err() {
            fork::exit_now(exit::for_signal(libc::SIGTERM));
        }
    }

    fn remark(&self, remark: Remark) {
        write_line(&self.remarks, &(self.launcher, remark));
    }
}

impl Observer for RunnerPipes {
    fn queued(&self, _job: &Allocation, _step_id: &str) {
        self.send(&Progress::Queued);
    }

    fn admitted(&self, _job: &Allocation, step_id: &str, plan: &Plan) {
        let holds = !plan.hold.is_empty();
        self.send(&Progress::Admitted { step: step_id.into(), holds, tasks: plan.tasks.len() });
        self.wait_for_permission();
    }

    fn leaving_for_srun(&self) {
        self.send(&Progress::LeavingForSrun);
        self.wait_for_permission();
    }

    fn killed_leftovers(&self) {
        self.remark(Remark::KilledLeftovers);
    }

    fn cancelled(&self) {
        self.remark(Remark::Cancelled);
    }

    fn failed_on(&self, gpus: &[NodeIndex]) {
        self.remark(Remark::FailedOn(gpus.to_vec()));
    }
}

/// Writes a line of JSON in one piece. A runner that has gone is not an error of the item's.
fn write_line(mut pipe: &PipeWriter, value: &impl Serialize) {
    if let Ok(line) = serde_json::to_string(value) {
        let _ = pipe.write_all((line + "\n").as_bytes());
    }
}
