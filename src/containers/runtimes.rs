//! Lists the container runtimes that steprun knows, such as Docker and Apptainer.

use std::ffi::{OsStr, OsString};
use std::path::Path;

/// A container runtime that steprun knows.
pub struct ContainerRuntime {
    /// The file names of the container runtime's programs.
    pub programs: &'static [&'static str],
    /// The prefixes with which the runtime passes variables into a container: `APPTAINERENV_NAME`
    /// outside becomes `NAME` inside.
    pub variable_prefixes: &'static [&'static str],
    /// How to read the container runtime's command line. `None` if steprun does not rewrite it.
    pub syntax: Option<Syntax>,
}

/// How to read a command line that starts a container.
pub struct Syntax {
    /// The subcommands that start a container.
    pub subcommands: &'static [&'static [&'static str]],
    /// The container runtime's options that take no value. Every other option takes one.
    pub switches: &'static [&'static str],
    /// The options that say where containers are kept, and that may also follow the subcommand.
    pub store_options: &'static [&'static str],
    /// Whether the runtime is an engine like Docker, whose container runs outside the task's
    /// process tree or cgroup and has only the devices that it is given. Otherwise the container
    /// has the task's CPUs and devices, and lacks only the task's variables.
    pub is_engine: bool,
}

/// The syntax of both Docker and podman. `docker` is often a script that runs podman, so the name
/// does not tell them apart; [`super::engine::Engine`] does.
const DOCKER_AND_PODMAN: Syntax = Syntax {
    subcommands: &[&["run"], &["container", "run"]],
    switches: &[
        "-D",
        "-P",
        "-d",
        "-i",
        "-q",
        "-r",
        "-t",
        "--debug",
        "--detach",
        "--disable-content-trust",
        "--env-host",
        "--help",
        "--http-proxy",
        "--init",
        "--interactive",
        "--no-healthcheck",
        "--no-hostname",
        "--no-hosts",
        "--noout",
        "--oom-kill-disable",
        "--passwd",
        "--privileged",
        "--publish-all",
        "--quiet",
        "--read-only",
        "--read-only-tmpfs",
        "--remote",
        "--replace",
        "--rm",
        "--rmi",
        "--rootfs",
        "--sig-proxy",
        "--syslog",
        "--tls",
        "--tls-verify",
        "--tlsverify",
        "--trace",
        "--transient-store",
        "--tty",
        "--unsetenv-all",
        "--use-api-socket",
    ],
    store_options: &[
        "--cgroup-manager",
        "--connection",
        "--remote",
        "--root",
        "--runroot",
        "--storage-driver",
        "--storage-opt",
        "--tmpdir",
        "--transient-store",
        "--url",
    ],
    is_engine: true,
};

const ENROOT: Syntax = Syntax {
    subcommands: &[&["start"]],
    switches: &["-h", "-r", "-w", "--help", "--ipc", "--net", "--pid", "--root", "--rw", "--uts"],
    store_options: &[],
    is_engine: false,
};

pub const RUNTIMES: [ContainerRuntime; 3] = [
    ContainerRuntime {
        programs: &["docker", "nvidia-docker", "podman", "podman-remote"],
        variable_prefixes: &[],
        syntax: Some(DOCKER_AND_PODMAN),
    },
    ContainerRuntime {
        programs: &["apptainer", "singularity"],
        variable_prefixes: &["APPTAINERENV_", "SINGULARITYENV_"],
        syntax: None,
    },
    ContainerRuntime { programs: &["enroot"], variable_prefixes: &[], syntax: Some(ENROOT) },
];

impl ContainerRuntime {
    /// Returns the runtime that a command line runs, directly or through a wrapper such as `env` or
    /// `timeout`.
    pub fn run_by(words: &[OsString]) -> Option<&'static Self> {
        Self::of(super::wrappers::unwrap(words).command.first()?)
    }

    /// Returns the container runtime that `program` belongs to. The name may have a directory.
    pub fn of(program: &OsStr) -> Option<&'static Self> {
        let name = Path::new(program).file_name()?.to_str()?;
        RUNTIMES.iter().find(|runtime| runtime.programs.contains(&name))
    }
}
