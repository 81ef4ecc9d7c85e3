//! The driver process, a child that makes every call into a GPU driver.
//!
//! A call into a hung driver cannot be interrupted, and NVML starts threads and keeps devices open.
//! In a child, none of that reaches the launcher or its tasks.
//!
//! NVML can take seconds to start. By default the child ends as soon as it has answered, so that
//! a caller that goes on to exec leaves nothing behind. Between [`keep`] and [`release`] one child
//! answers every question, and after [`share`] it also answers the forks of this process.

mod amd_activity;
pub(super) mod nvidia_procfs;
mod nvml_activity;
mod nvml_cards;
pub(super) mod process;
mod questions;
mod session;
mod shared;
pub(super) mod snapshot;

use std::cell::RefCell;
use std::os::fd::RawFd;
use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(super) use self::nvml_cards::Card;
pub(super) use self::questions::Question;
use self::session::Session;
use self::shared::SharedSession;

const TIMEOUT_VARIABLE: &str = "STEPRUN_DRIVER_TIMEOUT";
/// Without persistence mode, each of a node's GPUs can take three seconds to start.
const DEFAULT_TIMEOUT_SECONDS: u16 = 30;

/// Why a driver gave no answer about a GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Failure {
    /// NVIDIA's library is not installed.
    NoLibrary,
    /// The driver hung or crashed. It may answer another time.
    Unanswered(String),
    /// The driver reported an error. Further lines give a remedy.
    Error(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoLibrary => {
                f.write_str("libnvidia-ml.so.1 cannot be loaded\ninstall the driver's libraries")
            }
            Self::Unanswered(cause) | Self::Error(cause) => f.write_str(cause),
        }
    }
}

impl std::error::Error for Failure {}

type Answer = Result<serde_json::Value, Failure>;

/// How long to wait for each answer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    /// All of `STEPRUN_DRIVER_TIMEOUT`.
    Full,
    /// A thirtieth of it and at least a second, for a caller that asks again if it needs the GPU.
    Brief,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Limits {
    /// For the driver process, and then NVML, to start.
    start: Duration,
    answer: Duration,
}

impl Limits {
    fn new(patience: Patience) -> Result<Self> {
        let seconds = match env::var(TIMEOUT_VARIABLE) {
            Err(_) => DEFAULT_TIMEOUT_SECONDS,
            Ok(text) => text.parse().ok().filter(|&seconds| seconds > 0).with_context(|| {
                let most = u16::MAX;
                format!("{TIMEOUT_VARIABLE}={text} is not a number of seconds from 1 to {most}")
            })?,
        };
        let answer_seconds = match patience {
            Patience::Full => seconds,
            Patience::Brief => seconds.div_ceil(DEFAULT_TIMEOUT_SECONDS),
        };
        Ok(Self {
            start: Duration::from_secs(seconds.into()),
            answer: Duration::from_secs(answer_seconds.into()),
        })
    }
}

#[derive(Default)]
struct Connection {
    /// Asked first, while it works.
    shared: Option<SharedSession>,
    own: Session,
    is_kept: bool,
}

thread_local! {
    static CONNECTION: RefCell<Connection> = RefCell::default();
}

/// Returns an answer for each question. A GPU that hangs or crashes the driver process spoils only
/// its own answer, since a new process takes the other questions.
pub(super) fn ask<T: DeserializeOwned>(
    questions: &[Question],
    patience: Patience,
) -> Result<Vec<Result<T, Failure>>> {
    let limits = Limits::new(patience)?;
    let answers = CONNECTION.with_borrow_mut(|connection| connection.ask(questions, limits));
    let parse = |value| serde_json::from_value(value).map_err(|it| Failure::Error(it.to_string()));
    Ok(answers.into_iter().map(|answer| answer.and_then(parse)).collect())
}

impl Connection {
    fn ask(&mut self, questions: &[Question], limits: Limits) -> Vec<Answer> {
        if let Some(shared) = &self.shared {
            match shared.ask(questions, limits) {
                Ok(answers) => return answers,
                Err(_) => self.shared = None,
            }
        }
        let answers = questions.iter().map(|question| self.own.ask(question, limits)).collect();
        if !self.is_kept {
            self.own.end_process();
        }
        answers
    }
}

/// Has the driver process stay after it has answered. The caller must [`release`] it before an exec.
pub fn keep() {
    CONNECTION.with_borrow_mut(|connection| connection.is_kept = true);
}

/// Ends this process's own driver process until the next question. A shared one stays.
pub fn rest() {
    CONNECTION.with_borrow_mut(|connection| connection.own.end_process());
}

/// Ends the driver process. In a fork, it only closes the connection to a shared one.
pub fn release() {
    CONNECTION.take();
}

/// Lets later forks of this process use its driver process. Calling it again costs one system call,
/// and repairs the arrangement if it has broken. On failure each fork starts a process of its own.
pub fn share() {
    CONNECTION.with_borrow_mut(|connection| {
        if !connection.shared.as_ref().is_some_and(SharedSession::is_running) {
            connection.shared = SharedSession::start(std::mem::take(&mut connection.own)).ok();
        }
    });
}

/// Keeps NVML running for a step's [meter](super::meter), if it has been started already.
pub fn leave_for_meter() {
    if CONNECTION.with_borrow(|connection| connection.own.has_nvml()) {
        share();
    }
    rest();
}

/// Returns the one descriptor that a new child needs in order to [`ask`], if it needs any.
pub(super) fn descriptor_for_child() -> Option<RawFd> {
    rest();
    CONNECTION.with_borrow(|connection| connection.shared.as_ref().map(SharedSession::descriptor))
}
