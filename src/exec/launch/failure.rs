//! How a task's process tells its parent that it has failed before its program could run.

use std::fs::File;
use std::io::Read;
use std::os::fd::BorrowedFd;

use nix::errno::Errno;
use nix::unistd::write;
use steprun_plan::message::Refusal;

use super::child::Stage;

/// What a forked child reports before it exits, if its set-up or its `exec` fails.
#[derive(Clone, Copy)]
pub struct TaskFailure {
    /// The task's local rank.
    pub rank: usize,
    pub stage: Stage,
    pub errno: Errno,
}

impl TaskFailure {
    /// Writes this failure to the pipe that the parent process reads. This does not allocate, so it
    /// is safe between `fork` and `exec`.
    pub fn send(self, pipe: BorrowedFd<'_>) {
        let [a, b, c, d] = (self.rank as u32).to_ne_bytes();
        let _ = write(pipe, &[a, b, c, d, self.stage as u8, self.errno as u8]);
    }

    /// Reads one forked task's failure from the non-blocking pipe, if a task has written one.
    pub fn receive(mut pipe: &File) -> Option<Self> {
        let mut record = [0; 6];
        pipe.read_exact(&mut record).ok()?;
        let [a, b, c, d, stage, errno] = record;
        Some(Self {
            rank: u32::from_ne_bytes([a, b, c, d]) as usize,
            stage: *Stage::ALL.get(usize::from(stage))?,
            errno: Errno::from_raw(errno.into()),
        })
    }

    pub fn refusal(self) -> Refusal {
        Refusal::cannot_start(format!(
            "task {} could not {}: {}",
            self.rank,
            self.stage.action(),
            self.errno.desc()
        ))
    }
}
