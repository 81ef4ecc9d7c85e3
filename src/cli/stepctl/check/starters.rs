//! Checks that HTCondor, Grid Engine, LSF and PBS start their jobs through `steprun-starter`.

use std::process::{Command, Stdio};

use super::hook::{Hook, HookState, can_run};

/// The seconds that a resource manager's command may take to show the manager's configuration.
const TIMEOUT_SECONDS: &str = "20";

/// How to check a resource manager that can run a program in front of each job.
struct Manager {
    name: &'static str,
    /// One of the resource manager's programs. The manager counts as installed, and is checked,
    /// only if this program is in `PATH`.
    program: &'static str,
    /// A shell script that prints which program the resource manager runs in front of each job, one
    /// line for each queue.
    script: &'static str,
    /// The text that each line of the resource manager's settings has if `steprun-starter` is set
    /// up.
    expected: &'static str,
    /// How an admin sets this resource manager up to start jobs through `steprun-starter`.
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

/// Checks each of the resource managers that is installed on this host.
pub fn find() -> Vec<Hook> {
    MANAGERS.iter().filter(|manager| is_on_path(manager.program)).map(Manager::check).collect()
}

fn is_on_path(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|directory| can_run(&directory.join(program)))
}

impl Manager {
    fn check(&self) -> Hook {
        let settings = self.settings();
        let (state, text) = if settings.is_empty() {
            (HookState::Unknown, "it does not show its config to this user".into())
        } else if let Some(path) = self.unrunnable_starter(&settings) {
            (HookState::Wrong, format!("it names {path}, which cannot be run; {}", self.remedy))
        } else if settings.lines().all(|line| line.contains(self.expected)) {
            (HookState::Installed, "its jobs start through steprun-starter".into())
        } else {
            (HookState::Missing, self.remedy.into())
        };
        Hook { manager: self.name, state, text }
    }

    /// Returns the resource manager's settings for starting jobs, as `self.script` prints them. The
    /// result is empty if the script failed.
    fn settings(&self) -> String {
        let mut command = Command::new("timeout");
        command.args([TIMEOUT_SECONDS, "sh", "-c", self.script]).stdin(Stdio::null());
        match command.output() {
            Ok(output) => String::from_utf8_lossy(&output.stdout).into_owned(),
            Err(_) => String::new(),
        }
    }

    /// Returns the first path to `steprun-starter` in `settings` that is not an executable file.
    fn unrunnable_starter<'a>(&self, settings: &'a str) -> Option<&'a str> {
        settings
            .split(|sign: char| sign.is_whitespace() || "\"[],=".contains(sign))
            .filter(|word| word.starts_with('/') && word.contains(self.expected))
            .find(|path| !can_run(path.as_ref()))
    }
}
