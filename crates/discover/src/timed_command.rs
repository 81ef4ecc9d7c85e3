//! Runs the client of another program, such as `docker` or `flux`, with a deadline. Such a client
//! hangs if its daemon does.
//!
//! Existing crates for timing out a command wait in a second thread or install a `SIGCHLD` handler,
//! and steprun's processes, which fork and read signals from a descriptor, can have neither.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use steprun_sys::process;

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The error for a command that was killed at its deadline.
#[derive(Debug)]
pub struct NoAnswer {
    name: String,
    patience: Duration,
}

impl std::fmt::Display for NoAnswer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} gave no answer in {} s", self.name, self.patience.as_secs())
    }
}

impl std::error::Error for NoAnswer {}

/// Runs `command` and returns its standard output. The command's process group is killed once
/// `patience` has passed. Error messages refer to the command as `name`.
pub fn output(command: &mut Command, name: &str, patience: Duration) -> Result<String> {
    // The command's output goes to files in memory (`memfd`), not to pipes. A pipe would be kept
    // open by any process that the command leaves behind.
    let output = File::from(memfd_create("output", MFdFlags::MFD_CLOEXEC)?);
    let errors = File::from(memfd_create("errors", MFdFlags::MFD_CLOEXEC)?);
    // If SIGCHLD were left ignored, the kernel would discard the command's exit status.
    process::default_action(libc::SIGCHLD);
    // The external command, such as `docker` or `flux`, is killed if this process dies. A hung
    // command would otherwise count as a live process of the step, and keep the step's GPUs
    // reserved.
    //
    // SAFETY: between fork and exec the closure makes one system call.
    #[expect(unsafe_code)]
    unsafe {
        command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?))
    };
    let mut child = command
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(errors.try_clone()?)
        .process_group(0)
        .spawn()
        .with_context(|| format!("cannot run {name}"))?;
    let deadline = Instant::now() + patience;
    while Instant::now() < deadline {
        match child.try_wait()? {
            Some(status) if status.success() => return text_of(output),
            Some(_) => bail!("{name} failed: {}", text_of(errors)?.trim().replace('\n', "; ")),
            None => std::thread::sleep(POLL_INTERVAL),
        }
    }
    process::signal_group(Pid::from_raw(child.id() as i32), libc::SIGKILL);
    child.wait()?;
    bail!(NoAnswer { name: name.into(), patience })
}

fn text_of(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
