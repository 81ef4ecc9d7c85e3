//! Running `stepctl`. Its lines are orders, which start with `@`, or else messages for the user.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

const PATIENCE: Duration = Duration::from_secs(60);
const MAX_OUTPUT_BYTES: usize = 16 << 20;

/// `settings` are the words after our name in plugstack.conf.
pub fn stepctl(settings: &[OsString], hook: &str) -> Command {
    let named = settings.iter().find_map(|word| word.as_bytes().strip_prefix(b"stepctl="));
    let mut command = Command::new(named.map_or("/usr/bin/stepctl".as_ref(), OsStr::from_bytes));
    command.args(["slurm-hook", "--", hook]);
    command
}

/// Whether the step may go on. Its last order says so, since its exit status may be lost to us.
pub fn obey(
    command: &mut Command,
    say: &dyn Fn(&str),
    mut order: impl FnMut(&str, &str) -> Result<(), String>,
) -> Result<bool, String> {
    let program = command.get_program().display().to_string();
    let output = output(command).map_err(|error| format!("cannot run {program}: {error}"))?;
    for line in String::from_utf8_lossy(&output).lines() {
        match line.strip_prefix('@').map(|line| line.split_once(' ').unwrap_or((line, ""))) {
            None => say(line),
            Some(("go", _)) => return Ok(true),
            Some(("refuse", _)) => return Ok(false),
            Some((verb, text)) => order(verb, text)?,
        }
    }
    Err(format!("{program} ended without an answer"))
}

pub fn unknown(verb: &str) -> String {
    format!("steprun.so does not know the order {verb:?}; install it and stepctl in one version")
}

pub fn to_stderr(line: &str) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Its standard output and error, up to its last order.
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
