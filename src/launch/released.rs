//! Tasks that have been let run, and how one tells us that it could not start.

use std::cell::Cell;
use std::fs::File;
use std::io::{Read, Write};

use nix::errno::Errno;
use nix::unistd::Pid;

use super::child::Stage;
use crate::message::Refusal;

/// A child's last word. Its rank is local.
#[derive(Clone, Copy)]
pub struct Failure {
    pub rank: usize,
    pub stage: Stage,
    pub errno: Errno,
}

impl Failure {
    /// Allocates nothing.
    pub fn send(self, mut pipe: &File) {
        let [a, b, c, d] = (self.rank as u32).to_ne_bytes();
        let _ = pipe.write(&[a, b, c, d, self.stage as u8, self.errno as u8]);
    }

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
        Refusal::new(format!(
            "task {} could not {}: {}",
            self.rank,
            self.stage.action(),
            self.errno.desc()
        ))
    }
}

pub fn no_process(rank: usize, errno: Errno) -> Refusal {
    Refusal::new(format!("cannot make a process for task {rank}: {}", errno.desc()))
        .remedy("run fewer tasks, or raise the limit on processes (ulimit -u, pids.max)")
}

pub struct Released {
    /// In the order of their ranks.
    pub pids: Vec<Pid>,
    failures: File,
    first_failure: Cell<Option<Failure>>,
}

impl Released {
    pub fn new(pids: Vec<Pid>, failures: File) -> Self {
        Self { pids, failures, first_failure: Cell::new(None) }
    }

    /// The first task whose exec has failed, if any has by now.
    pub fn failure(&self) -> Option<Failure> {
        self.first_failure.update(|first| first.or_else(|| Failure::receive(&self.failures)));
        self.first_failure.get()
    }
}
