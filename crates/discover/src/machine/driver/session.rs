//! Asks questions of the child process that calls GPU drivers, and replaces that child when it
//! hangs or dies.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use steprun_sys::process::ProcessHandle;

use super::process::{Channel, Child};
use super::questions::{Question, answer_all};
use super::{Answer, DriverFailure, Limits, TIMEOUT_VARIABLE};

/// A GPU that did not answer its driver is asked again only after a pause, which doubles with each
/// further failure. This is the most times that the pause doubles.
const MAX_DOUBLINGS: u32 = 5;

/// A child process that calls GPU drivers and is started on demand, and a record of the cards that
/// did not answer.
#[derive(Default)]
pub struct Session {
    process: Option<DriverProcess>,
    /// The GPU cards about which the driver did not answer, keyed by [`Question::subject`].
    silences: HashMap<String, Silence>,
}

struct DriverProcess {
    channel: Channel,
    owner: Owner,
    has_nvml: bool,
}

/// How this process is related to the process that calls GPU drivers, which decides how this
/// process ends the other.
enum Owner {
    /// The process that calls GPU drivers is a child of this process, and is killed when the value
    /// is dropped.
    Parent(Child),
    /// The process that calls GPU drivers is a sibling of this process. This process kills the
    /// sibling through a pidfd, and their common parent reaps it.
    Fork(ProcessHandle),
}

/// A record that a GPU card, or NVML as a whole, did not answer. Each try costs a whole timeout, so
/// that card or NVML is not asked again until a pause has passed.
struct Silence {
    failure: DriverFailure,
    waited: Duration,
    tries: u32,
    ask_again_at: Instant,
}

impl Session {
    /// Returns the driver's answer, or the earlier failure if the question's card recently did not
    /// answer.
    pub fn ask(&mut self, question: &Question, limits: Limits) -> Answer {
        let subject = question.subject();
        if let Some(silence) = self.silences.get(&subject)
            && limits.answer <= silence.waited
            && Instant::now() < silence.ask_again_at
        {
            return Err(silence.failure.clone());
        }
        let mut outcome = self.exchange(question, limits);
        // The child that calls the GPU driver may have been killed while it was idle, which says
        // nothing about the health of the GPU that the question is about. So the question is tried
        // once more with a new process.
        if outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::TimedOut) {
            self.end_process();
            outcome = self.exchange(question, limits);
        }
        match outcome {
            Ok(answer) => {
                self.silences.remove(&subject);
                answer
            }
            Err(error) => {
                self.end_process();
                Err(self.note_silence(subject, &error, limits.answer))
            }
        }
    }

    /// Sends one question to the child process that calls GPU drivers, and waits for the answer.
    /// That child and NVML are started first if need be.
    fn exchange(&mut self, question: &Question, limits: Limits) -> io::Result<Answer> {
        let starts_nvml = matches!(question, Question::StartNvml);
        if question.needs_nvml()
            && !starts_nvml
            && !self.has_nvml()
            && let Err(failure) = self.ask(&Question::StartNvml, limits)
        {
            return Ok(Err(failure));
        }
        let process = match &mut self.process {
            Some(process) => process,
            None => self.process.insert(DriverProcess::start(limits.start)?),
        };
        process.channel.send(question)?;
        let answer: Answer = process.channel.receive(Some(limits.answer))?;
        process.has_nvml |= starts_nvml && answer.is_ok();
        Ok(answer)
    }

    /// Records that `subject`, a GPU card or NVML as a whole, did not answer, sets when to try
    /// again, and returns the failure to report.
    fn note_silence(
        &mut self,
        subject: String,
        error: &io::Error,
        waited: Duration,
    ) -> DriverFailure {
        let failure = DriverFailure::Unanswered(match error.kind() {
            ErrorKind::TimedOut => format!(
                "the driver did not answer in {} s, and may be hung; \
                 if it is only slow, raise {TIMEOUT_VARIABLE}",
                waited.as_secs()
            ),
            ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
                "the driver crashed when it was asked".into()
            }
            _ => format!("cannot run a process to ask the driver: {error}"),
        });
        let earlier_tries = self.silences.get(&subject).map_or(0, |silence| silence.tries);
        let pause = waited * (1 << earlier_tries.min(MAX_DOUBLINGS));
        let silence = Silence {
            failure: failure.clone(),
            waited,
            tries: earlier_tries + 1,
            ask_again_at: Instant::now() + pause,
        };
        self.silences.insert(subject, silence);
        failure
    }

    pub fn has_nvml(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.has_nvml)
    }

    pub fn end_process(&mut self) {
        if let Some(DriverProcess { owner: Owner::Fork(handle), .. }) = self.process.take() {
            let _ = handle.signal(Signal::SIGKILL);
        }
    }

    /// The socket to the child process that calls GPU drivers, if one is running.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.process.as_ref().map(|process| process.channel.descriptor())
    }

    /// Takes over the child process that calls GPU drivers. This is called in a fork of the process
    /// that started that child.
    pub fn inherit(&mut self) {
        if let Some(process) = &mut self.process
            && let Owner::Parent(child) = &process.owner
            && let Ok(handle) = ProcessHandle::open(child.id())
        {
            process.owner = Owner::Fork(handle);
        }
    }

    /// Gives up the child process that calls GPU drivers, after a fork has taken that child over.
    /// The child is returned only so that this process can reap it.
    pub fn into_child(self) -> Option<Child> {
        match self.process?.owner {
            Owner::Parent(child) => Some(child),
            Owner::Fork(_) => None,
        }
    }
}

impl DriverProcess {
    fn start(limit: Duration) -> io::Result<Self> {
        let (child, socket) = Child::start(None, answer_all)?;
        let mut channel = Channel::new(socket);
        channel.receive::<()>(Some(limit))?;
        Ok(Self { channel, owner: Owner::Parent(child), has_nvml: false })
    }
}
