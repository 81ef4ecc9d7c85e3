//! Whether each resource manager on this host calls steprun for its jobs.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::unistd::{AccessFlags, access};
use serde::Serialize;
use steprun_discover::slurm_conf;

const PLUGIN: &str = "steprun.so";

/// Where Slurm's usual builds look for a plugin. `*` is Debian's name for the architecture.
const PLUGIN_DIRECTORIES: [&str; 4] =
    ["/usr/lib64/slurm", "/usr/local/lib/slurm", "/usr/lib/*/slurm-wlm", "/usr/lib/*/slurm"];

/// A manager that takes a starter.
struct Manager {
    name: &'static str,
    /// The program that tells of its config, and a script that prints what names the starter.
    program: &'static str,
    script: &'static str,
    /// In each line that the script prints.
    expected: &'static str,
    remedy: &'static str,
}

const MANAGERS: [Manager; 5] = [
    Manager {
        name: "htcondor",
        program: "condor_config_val",
        script: "condor_config_val USER_JOB_WRAPPER || echo",
        expected: "steprun-starter",
        remedy: "set USER_JOB_WRAPPER = /usr/bin/steprun-starter",
    },
    Manager {
        name: "gridengine",
        program: "qconf",
        script: "for queue in $(qconf -sql); do qconf -sq $queue | grep ^starter_method; done",
        expected: "steprun-starter",
        remedy: "give each queue starter_method /usr/bin/steprun-starter",
    },
    Manager {
        name: "lsf",
        program: "bqueues",
        script: "queues=$(bqueues -l) && echo \"$queues\" |
            awk '/^QUEUE:/ && seen++ { print \"\" } /^JOB_STARTER/ { printf \"%s\", $0 } END { print \"\" }'",
        expected: "steprun-starter",
        remedy: "give each queue JOB_STARTER = /usr/bin/steprun-starter",
    },
    Manager {
        name: "pbs",
        program: "pbs_mom",
        script: "hooks=$(qmgr -c 'list hook') && { echo \"$hooks\" | grep '^Hook steprun' || echo; }",
        expected: "steprun",
        remedy: "import examples/pbs_hook.py as the hook steprun",
    },
    Manager {
        name: "flux",
        program: "flux",
        script: "flux config get --default=[] ingest.frobnicator.plugins | tr -d '\\n'; echo",
        expected: "flux_starter",
        remedy: "add examples/flux_starter.py to ingest.frobnicator.plugins",
    },
];

#[derive(Serialize)]
pub struct Hook {
    pub manager: &'static str,
    pub state: State,
    pub text: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Installed,
    Missing,
    /// Jobs would fail, or go unchecked while it seems to be there.
    Wrong,
    /// The manager did not answer.
    Unknown,
}

impl State {
    pub fn word(self) -> &'static str {
        match self {
            Self::Installed => "installed",
            Self::Missing => "missing",
            Self::Wrong => "WRONG",
            Self::Unknown => "unknown",
        }
    }
}

pub fn find() -> Vec<Hook> {
    let slurm = slurm_conf::find().map(|main| ("slurm", plugin(&main)));
    let others = MANAGERS.iter().filter(|it| is_on_path(it.program)).map(|it| (it.name, it.ask()));
    let hook = |(manager, (state, text))| Hook { manager, state, text };
    slurm.into_iter().chain(others).map(hook).collect()
}

fn can_run(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

fn is_on_path(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|directory| can_run(&directory.join(program)))
}

fn plugin(main: &Path) -> (State, String) {
    let stack = slurm_conf::plugstack(main);
    let (lines, file) = (slurm_conf::lines(&stack), stack.display());
    let lines = Vec::from_iter(lines.iter().map(|line| Vec::from_iter(line.split_whitespace())));
    let position =
        |part| lines.iter().position(|words| words.iter().take(2).any(|it| it.contains(part)));
    let Some(at) = position("steprun") else {
        return (State::Missing, format!("add `required {PLUGIN}` to {file}"));
    };
    let fault = match lines[at][..] {
        ["required", path, ref settings @ ..] => {
            let named = settings.iter().find_map(|word| word.strip_prefix("stepctl="));
            let stepctl = named.unwrap_or("/usr/bin/stepctl");
            if !places(main, path).iter().any(|it| it.is_file()) {
                format!("names {path}, which Slurm cannot find; install steprun-slurm")
            } else if !can_run(stepctl.as_ref()) {
                format!("needs {stepctl}; install it, or add stepctl=PATH to the line")
            } else if position("pyxis").is_some_and(|containers| containers < at) {
                "has pyxis first, whose containers lack stepctl; move steprun's line up".into()
            } else {
                return (State::Installed, file.to_string());
            }
        }
        _ => format!("must say `required {PLUGIN}`, or Slurm may go on without it"),
    };
    (State::Wrong, format!("{file} {fault}"))
}

/// Where Slurm would look for the plugin `name`.
fn places(main: &Path, name: &str) -> Vec<PathBuf> {
    let architecture = format!("{}-linux-gnu", std::env::consts::ARCH);
    let usual = || PLUGIN_DIRECTORIES.join(":").replace('*', &architecture);
    let directories = slurm_conf::value(main, "PluginDir").unwrap_or_else(usual);
    directories.split(':').map(|directory| Path::new(directory).join(name)).collect()
}

impl Manager {
    fn ask(&self) -> (State, String) {
        let mut command = Command::new("timeout");
        let output = command.args(["20", "sh", "-c", self.script]).stdin(Stdio::null()).output();
        let said = output.map(|it| it.stdout).unwrap_or_default();
        let said = String::from_utf8_lossy(&said);
        let words = said.split(|it: char| it.is_whitespace() || "\"[],=".contains(it));
        let mut paths = words.filter(|word| word.starts_with('/') && word.contains(self.expected));
        let is_usable = |path: &Path| can_run(path) || path.extension().is_some() && path.is_file();
        if said.is_empty() {
            (State::Unknown, "it does not show its config to this user".into())
        } else if let Some(path) = paths.find(|path| !is_usable(path.as_ref())) {
            (State::Wrong, format!("it names {path}, which cannot be run; {}", self.remedy))
        } else if said.lines().all(|line| line.contains(self.expected)) {
            (State::Installed, "its jobs start through steprun-starter".into())
        } else {
            (State::Missing, self.remedy.into())
        }
    }
}
