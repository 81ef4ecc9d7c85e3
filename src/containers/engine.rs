//! Talks to Docker or podman by running the user's own client program, with a timeout.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use steprun_discover::timed_command::{self, NoAnswer};

/// How to run the user's `docker` or `podman` just as a task would run it.
pub struct Client {
    /// The `docker` or `podman` program, and the options that choose the daemon.
    pub words: Vec<OsString>,
    /// The whole environment that the `docker` or `podman` program is run with.
    pub variables: Vec<(OsString, OsString)>,
    pub directory: PathBuf,
    /// How long each `docker` or `podman` command may take: the config's `containers.timeout`.
    pub patience: Duration,
}

impl Client {
    /// Runs `docker` or `podman` with these arguments, and returns its standard output.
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

/// What `docker info` or `podman info` says about the engine that will run the containers.
pub struct Engine {
    /// Whether the engine is podman. Podman takes GPUs only by their CDI names and ignores
    /// `--gpus`, even when the client is Docker's.
    pub is_podman: bool,
    /// Whether a daemon starts the container. The container then inherits nothing from the task.
    pub is_daemon: bool,
    /// Whether the container engine can enforce `--cpuset-cpus`.
    pub has_cpusets: bool,
    /// Whether the container engine can enforce `--memory`.
    pub limits_memory: bool,
    /// The name of the host that the container engine runs on.
    pub host: Option<String>,
    /// Whether Docker's client uses a context other than the default, which may lead to another
    /// host.
    pub has_named_context: bool,
}

impl Engine {
    pub fn ask(client: &Client) -> Result<Self> {
        let answer = client.call(&["info", "--format", "{{json .}}"])?;
        let info: Value = serde_json::from_str(&answer)
            .context("its `info` did not print the JSON that Docker and podman print")?;
        // With no daemon, some releases of Docker's client still exit with 0, and report the error
        // only in this field.
        if let Some(error) = info["ServerErrors"][0].as_str() {
            bail!("{error}");
        }
        match info.get("host") {
            Some(host) => Ok(Self::from_podman_info(host)),
            None => Ok(Self::from_docker_info(&info)),
        }
    }

    /// Reads the answer of Docker's client, whose daemon may also be podman's service.
    fn from_docker_info(info: &Value) -> Self {
        let context = info["ClientInfo"]["Context"].as_str();
        Self {
            is_podman: info.get("BuildahVersion").is_some(),
            is_daemon: true,
            has_cpusets: info["CPUSet"] == true,
            limits_memory: info["MemoryLimit"] == true,
            host: info["Name"].as_str().map(String::from),
            has_named_context: context.is_some_and(|name| name != "default"),
        }
    }

    /// Reads the `host` object in the answer of podman's client.
    fn from_podman_info(host: &Value) -> Self {
        let mut controllers = host["cgroupControllers"].as_array().cloned().unwrap_or_default();
        // Podman lists every cgroup controller, but without root it can use them only if systemd
        // delegates them on cgroup v2.
        let has_user_manager = host["cgroupVersion"] == "v2" && host["cgroupManager"] == "systemd";
        if host["security"]["rootless"] == true && !has_user_manager {
            controllers.clear();
        }
        Self {
            is_podman: true,
            is_daemon: host["serviceIsRemote"] == true,
            has_cpusets: controllers.contains(&"cpuset".into()),
            limits_memory: controllers.contains(&"memory".into()),
            host: host["hostname"].as_str().map(String::from),
            has_named_context: false,
        }
    }

    /// Guesses the container engine, Docker or podman, from the program's name. A dry run uses
    /// this, because it must not ask a daemon.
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
