//! The pipes between a detached step and the `steprun --async` that waits to print the step's id.

use std::cell::RefCell;
use std::io::{PipeReader, PipeWriter, Write};
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};
use steprun_plan::{Allocation, Plan};
use steprun_sys::fork;

use crate::exit;
use crate::step::observer::Observer;

/// The one message that a detached step sends to the waiting `steprun --async`, as a line of JSON.
#[derive(Serialize, Deserialize)]
pub struct StepId {
    pub job: Option<String>,
    pub step: String,
}

/// A pipe to which `steprun --async` writes one byte, once it has printed the step's id. Nobody
/// reads the byte, so that every process which has the pipe can see it.
pub struct GoAhead(pub PipeReader);

impl GoAhead {
    /// Waits until `steprun --async` says that it has printed the step's id. Returns false if that
    /// process has ended without saying so, as after Ctrl-C.
    pub fn wait(&self) -> bool {
        let mut polled = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
        while poll(&mut polled, PollTimeout::NONE) == Err(Errno::EINTR) {}
        polled[0].revents().is_some_and(|events| events.contains(PollFlags::POLLIN))
    }
}

/// A detached step's link to the `steprun --async` that the user ran, which wants the step's id as
/// soon as there is one.
pub struct WaitingCaller {
    /// The pipe for the step's id. It is `None` once the id has been sent.
    id_pipe: RefCell<Option<PipeWriter>>,
    go_ahead: GoAhead,
}

impl WaitingCaller {
    pub fn new(id_pipe: PipeWriter, go_ahead: GoAhead) -> Self {
        Self { id_pipe: RefCell::new(Some(id_pipe)), go_ahead }
    }

    /// Sends the step's id to the waiting `steprun --async`, and waits until that has printed the
    /// id. If it is interrupted first, nobody knows of the step, and this process exits. Later
    /// calls do nothing.
    fn send_id(&self, job: &Allocation, step_id: &str) {
        let Some(mut pipe) = self.id_pipe.take() else { return };
        let id = StepId { job: job.job.clone(), step: step_id.into() };
        if let Ok(line) = serde_json::to_string(&id) {
            let _ = pipe.write_all((line + "\n").as_bytes());
        }
        if !self.go_ahead.wait() {
            fork::exit_now(exit::for_signal(libc::SIGINT));
        }
    }
}

impl Observer for WaitingCaller {
    fn queued(&self, job: &Allocation, step_id: &str) {
        self.send_id(job, step_id);
    }

    fn admitted(&self, job: &Allocation, step_id: &str, _plan: &Plan) {
        self.send_id(job, step_id);
    }
}
