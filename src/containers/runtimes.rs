//! The table of container runtimes.

use std::ffi::{OsStr, OsString};
use std::path::Path;

pub struct Runtime {
    /// The names that its program goes by.
    pub programs: &'static [&'static str],
    /// A variable whose name is one of these plus `NAME` becomes `NAME` in the container.
    pub variable_prefixes: &'static [&'static str],
    /// `None` if steprun leaves its command line alone.
    pub syntax: Option<Syntax>,
}

/// How to read a command line that starts a container.
pub struct Syntax {
    /// The subcommands that start a container.
    pub subcommands: &'static [&'static [&'static str]],
    /// The options that take no value. Every other option takes one.
    pub switches: &'static [&'static str],
    /// The options that say where containers are kept, and that may also follow the subcommand.
    pub store_options: &'static [&'static str],
    /// Whether the container runs outside the task's process tree or cgroup, with only the devices
    /// that it is given. If not, it has the task's CPUs and devices, and lacks only the variables.
    pub is_engine: bool,
}

/// `docker` is often a script that runs podman, so the two are read alike. Which of them answers is
/// learnt by asking: see [`super::engine::Engine`].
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

pub const RUNTIMES: [Runtime; 3] = [
    Runtime {
        programs: &["docker", "nvidia-docker", "podman", "podman-remote"],
        variable_prefixes: &[],
        syntax: Some(DOCKER_AND_PODMAN),
    },
    Runtime {
        programs: &["apptainer", "singularity"],
        variable_prefixes: &["APPTAINERENV_", "SINGULARITYENV_"],
        syntax: None,
    },
    Runtime { programs: &["enroot"], variable_prefixes: &[], syntax: Some(ENROOT) },
];

impl Runtime {
    /// The runtime that a command line runs, directly or through `env`, `timeout` and their like.
    pub fn run_by(words: &[OsString]) -> Option<&'static Self> {
        Self::of(super::wrappers::unwrap(words).command.first()?)
    }

    /// `program` is a command's first word, with or without a directory.
    pub fn of(program: &OsStr) -> Option<&'static Self> {
        let name = Path::new(program).file_name()?.to_str()?;
        RUNTIMES.iter().find(|runtime| runtime.programs.contains(&name))
    }
}
