//! The driver process, a child that makes every call into a GPU driver.
//!
//! A call into a hung driver cannot be interrupted, and NVML starts threads and keeps devices open.
//! In a child, none of that reaches steprun or its tasks.
//!
//! NVML can take seconds to start. By default the child ends as soon as it has answered, so that a
//! process that goes on to exec leaves nothing behind. Between [`keep`] and [`release`] one child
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

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(super) use self::nvml_cards::Card;
pub(super) use self::questions::Question;
use self::session::Session;
use self::shared::SharedSession;

const TIMEOUT_VARIABLE: &str = "STEPRUN_DRIVER_TIMEOUT";
/// How long a GPU driver has to answer, unless `STEPRUN_DRIVER_TIMEOUT` is set. Without persistence
/// mode, each of a node's GPUs can take three seconds to start.
const DEFAULT_TIMEOUT_SECONDS: u16 = 30;

/// Why a driver gave no answer about a GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DriverFailure {
    /// NVIDIA's library is not installed.
    NoLibrary,
    /// The GPU driver hung or crashed. It may still answer if it is asked again later.
    Unanswered(String),
    /// NVIDIA's library is installed, but did not start.
    NotStarted { cause: String, remedy: String },
    /// The driver reported an error, or could not be asked.
    Error(String),
}

impl DriverFailure {
    /// Returns what went wrong and, if it is known, what the user can do about that.
    pub fn cause_and_remedy(&self) -> (&str, Option<&str>) {
        match self {
            Self::NoLibrary => {
                ("libnvidia-ml.so.1 cannot be loaded", Some("install the driver's libraries"))
            }
            Self::NotStarted { cause, remedy } => (cause, Some(remedy)),
            Self::Unanswered(cause) | Self::Error(cause) => (cause, None),
        }
    }
}

impl fmt::Display for DriverFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cause_and_remedy() {
            (cause, Some(remedy)) => write!(f, "{cause}; {remedy}"),
            (cause, None) => f.write_str(cause),
        }
    }
}

impl std::error::Error for DriverFailure {}

/// An answer from the child process that calls the GPU driver, before it is parsed into the
/// question's own type.
type Answer = Result<serde_json::Value, DriverFailure>;

/// How long to wait for each answer from a GPU driver.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    /// Wait for the whole of `STEPRUN_DRIVER_TIMEOUT`.
    Full,
    /// Wait for a thirtieth of `STEPRUN_DRIVER_TIMEOUT`, and at least a second. This suits code
    /// that will ask the GPU driver again if it turns out to need the GPU.
    Brief,
}

/// The timeouts for one round of questions to the child process that calls the GPU driver.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Limits {
    /// How long the child process that calls the GPU driver has to start.
    start: Duration,
    /// How long the child process that calls the GPU driver has to answer each question.
    answer: Duration,
}

impl Limits {
    fn new(patience: Patience) -> Result<Self, DriverFailure> {
        let seconds = match env::var(TIMEOUT_VARIABLE) {
            Err(_) => DEFAULT_TIMEOUT_SECONDS,
            Ok(text) => text.parse().ok().filter(|&seconds| seconds > 0).ok_or_else(|| {
                let most = u16::MAX;
                DriverFailure::Error(format!(
                    "{TIMEOUT_VARIABLE}={text} is not a number of seconds from 1 to {most}"
                ))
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

/// The ways in which this process can reach a driver process, the child that calls GPU drivers.
#[derive(Default)]
struct Connection {
    /// The connection to a server that asks GPU drivers on behalf of several steprun processes.
    /// While that server works, this process needs no child of its own to call the drivers.
    shared: Option<SharedSession>,
    /// The child that calls GPU drivers for this process alone.
    own: Session,
    /// Whether this process's own child for calling GPU drivers stays alive between questions.
    is_kept: bool,
}

thread_local! {
    static CONNECTION: RefCell<Connection> = RefCell::default();
}

/// Has a child process put each question to the GPU driver, and returns the answers. A GPU that
/// hangs or crashes that child spoils only its own answer, since a new child takes the other
/// questions.
pub(super) fn ask<T: DeserializeOwned>(
    questions: &[Question],
    patience: Patience,
) -> Result<Vec<Result<T, DriverFailure>>, DriverFailure> {
    let limits = Limits::new(patience)?;
    let answers = CONNECTION.with_borrow_mut(|connection| connection.ask(questions, limits));
    Ok(answers.into_iter().map(|answer| answer.and_then(decode)).collect())
}

fn decode<T: DeserializeOwned>(value: serde_json::Value) -> Result<T, DriverFailure> {
    serde_json::from_value(value).map_err(|error| DriverFailure::Error(error.to_string()))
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

/// Keeps the child process that calls GPU drivers alive between questions. This process must call
/// [`release`] before an exec.
pub fn keep() {
    CONNECTION.with_borrow_mut(|connection| connection.is_kept = true);
}

/// Ends the child that calls GPU drivers for this process alone. The next question starts a new
/// child. A child that is shared with other processes is left running.
pub fn rest() {
    CONNECTION.with_borrow_mut(|connection| connection.own.end_process());
}

/// Ends the child process that calls GPU drivers. In a fork that shares such a child with its
/// parent, this only closes the connection.
pub fn release() {
    CONNECTION.take();
}

/// Lets later forks of this process use its driver process, the child that calls GPU drivers. If
/// sharing fails, each fork starts a driver process of its own.
///
/// A repeated call costs one system call, and restarts the shared process if that has died.
pub fn share() {
    CONNECTION.with_borrow_mut(|connection| {
        if !connection.shared.as_ref().is_some_and(SharedSession::is_running) {
            connection.shared = SharedSession::start(std::mem::take(&mut connection.own)).ok();
        }
    });
}

/// If NVML has been started, keeps the child process that runs NVML alive, for the
/// [meter](super::meter) that samples the step's GPU use. Otherwise ends that child.
pub fn leave_for_meter() {
    if CONNECTION.with_borrow(|connection| connection.own.has_nvml()) {
        share();
    }
    rest();
}

/// Returns the socket to the shared process that calls GPU drivers, if there is one. A new child
/// must keep that socket open in order to call [`ask`].
pub(super) fn descriptor_for_child() -> Option<RawFd> {
    rest();
    CONNECTION.with_borrow(|connection| connection.shared.as_ref().map(SharedSession::descriptor))
}
