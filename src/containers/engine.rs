//! Questions and orders to Docker or podman, through the user's own client and with a deadline.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use steprun_discover::timed_command::{self, NoAnswer};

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
        let mut command = Command::new(&self.words[0]);
        command
            .args(&self.words[1..])
            .args(arguments)
            .env_clear()
            .envs(self.variables.iter().cloned())
            .current_dir(&self.directory);
        match timed_command::output(&mut command, &name, self.patience) {
            Err(error) if error.is::<NoAnswer>() => {
                Err(error.context("containers.timeout has passed"))
            }
            outcome => outcome,
        }
    }
}

/// What Docker's daemon or podman says of itself.
pub struct Engine {
    /// Podman takes GPUs by their CDI names, even from Docker's client, and ignores its `--gpus`.
    pub is_podman: bool,
    /// A daemon starts the container, which then inherits nothing from the task.
    pub is_daemon: bool,
    pub has_cpusets: bool,
    pub limits_memory: bool,
    /// The name of the host that it runs on.
    pub host: Option<String>,
    /// Docker's client uses a context other than the default, which may lead to another host.
    pub has_named_context: bool,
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
                host: info["Name"].as_str().map(String::from),
                has_named_context: info["ClientInfo"]["Context"]
                    .as_str()
                    .is_some_and(|name| name != "default"),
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
            host: host["hostname"].as_str().map(String::from),
            has_named_context: false,
        })
    }

    /// For a dry run, which asks no daemon.
    pub fn assumed(program: &str) -> Self {
        let is_podman = !program.ends_with("docker");
        Self {
            is_podman,
            is_daemon: !is_podman,
            has_cpusets: true,
            limits_memory: true,
            host: None,
            has_named_context: false,
        }
    }
}
