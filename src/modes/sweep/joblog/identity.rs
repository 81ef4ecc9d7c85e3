//! The parts of a sweep's command line that must be the same for `--resume`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use serde::{Deserialize, Serialize};
use steprun_plan::message::Refusal;

use crate::modes::sweep::items::Items;
use crate::render::shell_words;
use crate::spec::StepSpec;

/// Describes the sweep that wrote a line of the job log.
#[derive(Clone, Serialize, Deserialize)]
pub struct SweepIdentity {
    /// The sweep's command with its placeholders, after `-D DIRECTORY` if that flag was given.
    command: String,
    /// The flags that change what a sweep's item computes. The job logs of release 0.1.0 lack this
    /// key.
    flags: Option<BTreeMap<String, String>>,
    /// How many items the sweep had. This number may change on `--resume`.
    items: usize,
}

impl SweepIdentity {
    pub fn of(spec: &StepSpec, items: &Items) -> Self {
        let task = &spec.task;
        let mut command = Vec::new();
        if let Some(directory) = &task.chdir {
            command.extend(["-D".into(), directory.into()]);
        }
        command.extend(spec.command.iter().cloned());

        let export = match &task.export {
            Some(list) if list.eq_ignore_ascii_case("ALL") => None,
            other => other.clone(),
        };
        let values = [
            ("--export", export),
            ("--input", task.input.clone()),
            ("--placeholder", spec.sweep.placeholder.clone().map(OsString::from)),
            ("--task-epilog", task.task_epilog.clone()),
            ("--task-prolog", task.task_prolog.clone()),
        ];
        let mut flags = BTreeMap::new();
        for (flag, value) in values {
            if let Some(value) = value {
                flags.insert(flag.into(), shell_words(&[value]));
            }
        }
        Self { command: shell_words(&command), flags: Some(flags), items: items.count() }
    }

    /// Refuses `--resume` if the sweep `logged`, which wrote a line of the job log at `path`, had
    /// another command or other flags than this sweep.
    pub fn ensure_same_as(&self, logged: &Self, path: &Path) -> Result<(), Refusal> {
        if logged.command != self.command {
            return Err(refuse_other(path, "command", format!("it ran: {}", logged.command)));
        }
        let (Some(logged_flags), Some(our_flags)) = (&logged.flags, &self.flags) else {
            return Ok(());
        };
        for flag in logged_flags.keys().chain(our_flags.keys()) {
            if logged_flags.get(flag) != our_flags.get(flag) {
                let before = spell_flag(logged_flags, flag);
                let now = spell_flag(our_flags, flag);
                return Err(refuse_other(
                    path,
                    flag,
                    format!("it had {before}, and this has {now}"),
                ));
            }
        }
        Ok(())
    }
}

fn spell_flag(flags: &BTreeMap<String, String>, flag: &str) -> String {
    match flags.get(flag) {
        Some(value) => format!("{flag}={value}"),
        None => format!("no {flag}"),
    }
}

fn refuse_other(path: &Path, what_differs: &str, detail: String) -> Refusal {
    let cause = format!("{} is the log of a sweep with another {what_differs}", path.display());
    Refusal::bad_flag(cause)
        .detail(detail)
        .remedy(format!("resume with the same {what_differs}, or name another --joblog"))
}
