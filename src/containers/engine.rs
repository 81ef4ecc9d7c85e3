//! Questions and orders to Docker or podman, through the user's own client and with a deadline.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde_json::Value;
use steprun_sys::process;

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The user's `docker` or `podman`, run as a task would run it.
pub struct Client {
    /// The program, and the options that choose the daemon.
    pub words: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
    pub directory: PathBuf,
    /// How long each command may take: `containers.timeout`.
    pub patience: Duration,
}

impl Client {
    /// Returns what the command prints.
    pub fn call(&self, arguments: &[&str]) -> Result<String> {
        let name = format!("`{} {}`", self.words[0].display(), arguments[0]);
        // Not pipes, which a process that the client leaves behind would keep open.
        let output = File::from(memfd_create("output", MFdFlags::MFD_CLOEXEC)?);
        let errors = File::from(memfd_create("errors", MFdFlags::MFD_CLOEXEC)?);
        // If it were left ignored, the kernel would discard the client's exit status.
        process::default_action(libc::SIGCHLD);
        let mut command = Command::new(&self.words[0]);
        // A client that hung after we were killed would keep the step's hold, since it has the mark.
        // SAFETY: between fork and exec this makes one system call.
        #[expect(unsafe_code)]
        unsafe {
            command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?))
        };
        let mut child = command
            .args(&self.words[1..])
            .args(arguments)
            .env_clear()
            .envs(self.variables.iter().cloned())
            .current_dir(&self.directory)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(errors.try_clone()?)
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot run {name}"))?;
        let deadline = Instant::now() + self.patience;
        while Instant::now() < deadline {
            match child.try_wait()? {
                Some(status) if status.success() => return text_of(output),
                Some(_) => bail!("{name} failed: {}", text_of(errors)?.trim().replace('\n', "; ")),
                None => std::thread::sleep(POLL_INTERVAL),
            }
        }
        process::signal_group(Pid::from_raw(child.id() as i32), libc::SIGKILL);
        child.wait()?;
        bail!("{name} gave no answer in {} s (containers.timeout)", self.patience.as_secs())
    }
}

fn text_of(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// What Docker's daemon or podman says of itself.
pub struct Engine {
    /// Podman takes GPUs by their CDI names, even from Docker's client, and ignores its `--gpus`.
    pub is_podman: bool,
    /// A daemon starts the container, which then inherits nothing from the task.
    pub is_daemon: bool,
    pub has_cpusets: bool,
    pub limits_memory: bool,
}

impl Engine {
    pub fn ask(client: &Client) -> Result<Self> {
        let answer = client.call(&["info", "--format", "{{json .}}"])?;
        let info: Value = serde_json::from_str(&answer)
            .context("its `info` did not print the JSON that Docker and podman print")?;
        // Some releases of Docker's client succeed without a daemon, and say so only here.
        if let Some(error) = info["ServerErrors"][0].as_str() {
            bail!("{error}");
        }
        let Some(host) = info.get("host") else {
            return Ok(Self {
                is_podman: info.get("BuildahVersion").is_some(),
                is_daemon: true,
                has_cpusets: info["CPUSet"] == true,
                limits_memory: info["MemoryLimit"] == true,
            });
        };
        let mut controllers = host["cgroupControllers"].as_array().cloned().unwrap_or_default();
        // Podman lists every controller, but without root it can use only those that systemd lends.
        let has_user_manager = host["cgroupVersion"] == "v2" && host["cgroupManager"] == "systemd";
        if host["security"]["rootless"] == true && !has_user_manager {
            controllers.clear();
        }
        Ok(Self {
            is_podman: true,
            is_daemon: host["serviceIsRemote"] == true,
            has_cpusets: controllers.contains(&"cpuset".into()),
            limits_memory: controllers.contains(&"memory".into()),
        })
    }

    /// For a dry run, which asks no daemon.
    pub fn assumed(program: &str) -> Self {
        let is_podman = !program.ends_with("docker");
        Self { is_podman, is_daemon: !is_podman, has_cpusets: true, limits_memory: true }
    }
}
