//! Whether each resource manager on this host calls steprun for its jobs.

use std::path::Path;
use std::process::{Command, Stdio};

use nix::unistd::{AccessFlags, access};
use serde::Serialize;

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

const MANAGERS: [Manager; 4] = [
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
        script: "hooks=$(qmgr -c 'list hook') && echo \"$hooks\" | awk '
            /^Hook / { name = $2 }
            name ~ /^steprun/ && /enabled = true/ { enabled = name }
            name == enabled && /event = .*execjob_launch/ { found = name }
            END { print found }'",
        expected: "steprun",
        remedy: "import examples/pbs_hook.py as the hook steprun, enabled for execjob_launch",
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

/// The hooks of the managers that take a starter.
pub fn find_starters() -> Vec<Hook> {
    let others = MANAGERS.iter().filter(|it| is_on_path(it.program)).map(|it| (it.name, it.ask()));
    let hook = |(manager, (state, text))| Hook { manager, state, text };
    others.map(hook).collect()
}

pub fn can_run(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

fn is_on_path(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|directory| can_run(&directory.join(program)))
}

impl Manager {
    fn ask(&self) -> (State, String) {
        let mut command = Command::new("timeout");
        let output = command.args(["20", "sh", "-c", self.script]).stdin(Stdio::null()).output();
        let said = output.map(|it| it.stdout).unwrap_or_default();
        let said = String::from_utf8_lossy(&said);
        let words = said.split(|it: char| it.is_whitespace() || "\"[],=".contains(it));
        let mut paths = words.filter(|word| word.starts_with('/') && word.contains(self.expected));
        if said.is_empty() {
            (State::Unknown, "it does not show its config to this user".into())
        } else if let Some(path) = paths.find(|path| !can_run(path.as_ref())) {
            (State::Wrong, format!("it names {path}, which cannot be run; {}", self.remedy))
        } else if said.lines().all(|line| line.contains(self.expected)) {
            (State::Installed, "its jobs start through steprun-starter".into())
        } else {
            (State::Missing, self.remedy.into())
        }
    }
}
