//! Running `stepctl`. Its lines are orders, which start with `@`, or else messages for the user.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::report::{Refused, Reporter};
use crate::settings::Settings;

const PATIENCE: Duration = Duration::from_secs(60);
const MAX_OUTPUT_BYTES: usize = 16 << 20;

pub fn stepctl(settings: &Settings, hook: &str) -> Command {
    let mut command = Command::new(&settings.stepctl);
    command.args(["slurm-hook", "--", hook]);
    command
}

/// All that `stepctl` has printed. The last line says whether the step may go on, since Slurm may
/// take the exit status from us.
pub struct Answer(String);

impl Answer {
    pub fn of(command: &mut Command) -> Result<Self, String> {
        let program = command.get_program().display().to_string();
        let output = output(command).map_err(|error| format!("cannot run {program}: {error}"))?;
        let text = String::from_utf8_lossy(&output).replace('\0', " ");
        match text.lines().last() {
            Some("@go" | "@refuse") => Ok(Self(text)),
            Some(line) => Err(format!("{program} ended without an answer, after {line:?}")),
            None => Err(format!("{program} ended without an answer")),
        }
    }

    /// Shows the messages, and has `carry_out` do each order that depends on the hook. An order
    /// that fails is a fault in the set-up. The orders after it are dropped, as they may rest on it.
    pub fn follow(
        &self,
        reporter: &Reporter,
        mut carry_out: impl FnMut(&str, &str) -> Result<(), String>,
    ) -> Result<(), Refused> {
        let mut lines = self.0.lines();
        while let Some(line) = lines.next() {
            let Some(order) = line.strip_prefix('@') else {
                (reporter.say)(line);
                continue;
            };
            match order.split_once(' ').unwrap_or((order, "")) {
                ("go", _) => break,
                ("refuse", _) => return Err(Refused),
                ("fault", cause) => reporter.fault(cause)?,
                // The lines that follow are the refusal as the user reads it.
                ("refusal", text) => {
                    let (kind, cause) = text.split_once(' ').unwrap_or((text, ""));
                    let message = Vec::from_iter(lines.take_while(|line| *line != "@refuse"));
                    return Err(reporter.refuse_with(&message, kind, cause));
                }
                (verb, text) => {
                    if let Err(cause) = carry_out(verb, text) {
                        return reporter.fault(&cause);
                    }
                }
            }
        }
        Ok(())
    }
}

pub fn unknown_order(verb: &str) -> String {
    format!("steprun.so does not know the order {verb:?}; install it and stepctl in one version")
}

/// The command's standard output and error, up to its last order.
fn output(command: &mut Command) -> io::Result<Vec<u8>> {
    let (mut reader, writer) = io::pipe()?;
    let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn()?;
    // This closes our copies of the pipe's other end.
    command.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null());
    let (deadline, mut output, mut piece) = (Instant::now() + PATIENCE, Vec::new(), [0; 4096]);
    let outcome = loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let ready = &mut [PollFd::new(reader.as_fd(), PollFlags::POLLIN)];
        match poll(ready, PollTimeout::try_from(left).unwrap_or(PollTimeout::ZERO)) {
            Err(Errno::EINTR) => continue,
            Ok(1) if output.len() < MAX_OUTPUT_BYTES => {}
            _ => break Err(io::Error::other(format!("no answer in {} s", PATIENCE.as_secs()))),
        }
        match reader.read(&mut piece) {
            Ok(0) | Err(_) => break Ok(()),
            Ok(length) => output.extend(&piece[..length]),
        }
        if output.ends_with(b"@go\n") || output.ends_with(b"@refuse\n") {
            break Ok(());
        }
    };
    // One that is stuck in the kernel would not end even so, and is not waited for.
    let _ = if outcome.is_ok() { child.wait().map(drop) } else { child.kill() };
    outcome.map(|()| output)
}
