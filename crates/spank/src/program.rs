//! Runs `stepctl slurm-hook`, and interprets its output.
//!
//! A line that starts with `@` is a *directive* to the plugin: a verb, a space, and the verb's
//! argument. Any other line is a message for the user. The last line is `@go` or `@refuse`.

use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::report::{Refused, Reporter};
use crate::settings::Settings;

/// How long `stepctl` may take before the plugin counts it as broken.
const TIMEOUT: Duration = Duration::from_secs(60);
/// The most that is read from `stepctl`, so that a wrong program in its place cannot fill memory.
const MAX_OUTPUT_BYTES: usize = 16 << 20;

/// Returns the command that runs `stepctl` for `hook`, which is `srun` or `task`.
pub fn stepctl(settings: &Settings, hook: &str) -> Command {
    let mut command = Command::new(&settings.stepctl);
    command.args(["slurm-hook", "--", hook]);
    command
}

/// The complete output of `stepctl`. Its last line says whether the step may go on. The exit status
/// cannot say that, because Slurm's own signal handling may reap the process first.
pub struct Answer(String);

impl Answer {
    /// Runs `command`. Fails unless its output ends with a verdict on the step.
    pub fn of(command: &mut Command) -> Result<Self, String> {
        let program = command.get_program().display().to_string();
        let output = output(command).map_err(|error| format!("cannot run {program}: {error}"))?;
        // Parts of the output of `stepctl` are passed to C functions, which would stop at a NUL
        // byte.
        let text = String::from_utf8_lossy(&output).replace('\0', " ");
        match text.lines().last() {
            Some("@go" | "@refuse") => Ok(Self(text)),
            Some(line) => Err(format!("{program} ended without an answer, after {line:?}")),
            None => Err(format!("{program} ended without an answer")),
        }
    }

    /// Shows the messages in the output of `stepctl`, and carries out its directives to the plugin,
    /// in order. `carry_out` is given the verb and the argument of each directive that is
    /// particular to the hook.
    ///
    /// A directive that fails is a fault in the site's set-up. The directives after it are skipped,
    /// since they may depend on it.
    pub fn follow(
        &self,
        reporter: &Reporter,
        mut carry_out: impl FnMut(&str, &str) -> Result<(), String>,
    ) -> Result<(), Refused> {
        let mut lines = self.0.lines();
        while let Some(line) = lines.next() {
            let Some(directive) = line.strip_prefix('@') else {
                (reporter.say)(line);
                continue;
            };
            match directive.split_once(' ').unwrap_or((directive, "")) {
                ("go", _) => break,
                ("refuse", _) => return Err(Refused),
                ("fault", cause) => reporter.fault(cause)?,
                // The lines of `stepctl`'s output that follow `@refusal` are the message that tells
                // the user why the step is refused.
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

pub fn unknown_directive(verb: &str) -> String {
    format!(
        "steprun.so does not know the directive {verb:?}; install it and stepctl in one version"
    )
}

/// Runs `command`, and returns its standard output and error together, up to the line `@go` or
/// `@refuse`.
fn output(command: &mut Command) -> io::Result<Vec<u8>> {
    let (reader, writer) = io::pipe()?;
    let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn()?;
    // `command` still holds the pipe's writing end, which would keep the reader from seeing its end.
    command.stdout(Stdio::null()).stderr(Stdio::null());

    let output = read_until_verdict(reader);
    if output.is_ok() {
        let _ = child.wait();
    } else {
        // A child that is stuck in the kernel does not die even of SIGKILL, so it is not waited for.
        let _ = child.kill();
    }
    output
}

/// Reads until the line `@go` or `@refuse`, or the end of the pipe. The end alone would not do,
/// since a process that `stepctl` has started could keep the pipe open.
fn read_until_verdict(mut reader: PipeReader) -> io::Result<Vec<u8>> {
    let deadline = Instant::now() + TIMEOUT;
    let mut output = Vec::new();
    let mut buffer = [0; 4096];
    while !output.ends_with(b"@go\n") && !output.ends_with(b"@refuse\n") {
        let time_left = deadline.saturating_duration_since(Instant::now());
        let ready = &mut [PollFd::new(reader.as_fd(), PollFlags::POLLIN)];
        match poll(ready, PollTimeout::try_from(time_left).unwrap_or(PollTimeout::ZERO)) {
            Err(Errno::EINTR) => continue,
            Ok(1) if output.len() < MAX_OUTPUT_BYTES => {}
            _ => return Err(io::Error::other(format!("no answer in {} s", TIMEOUT.as_secs()))),
        }
        match reader.read(&mut buffer) {
            Ok(0) | Err(_) => break,
            Ok(length) => output.extend(&buffer[..length]),
        }
    }
    Ok(output)
}
