//! Those of `srun`'s input variables that stand for flags about the tasks' streams and their end.

use std::env::var_os;
use std::ffi::{OsStr, OsString};

use super::place::Place;
use crate::allocation::variables::Variables;

const VALUES: [(&str, &str); 9] = [
    ("SLURM_KILL_BAD_EXIT", "--kill-on-bad-exit"),
    ("SLURM_OPEN_MODE", "--open-mode"),
    ("SLURM_TASK_EPILOG", "--task-epilog"),
    ("SLURM_TASK_PROLOG", "--task-prolog"),
    ("SLURM_TIMELIMIT", "--time"),
    ("SLURM_WAIT", "--wait"),
    ("SRUN_ERROR", "--error"),
    ("SRUN_INPUT", "--input"),
    ("SRUN_OUTPUT", "--output"),
];
const SWITCHES: [(&str, &str); 2] =
    [("SLURM_LABELIO", "--label"), ("SLURM_UNBUFFEREDIO", "--unbuffered")];

/// A variable, and the word of a command line that it stands for.
#[derive(Debug)]
pub struct ImpliedFlag {
    pub variable: &'static str,
    pub word: OsString,
}

impl ImpliedFlag {
    /// None in a task: whatever started that has obeyed them already.
    pub fn all() -> Vec<Self> {
        if super::job(&Variables::Ours).is_none() || var_os("STEPRUN_STEP_ID").is_some() {
            return Vec::new();
        }
        let values = VALUES.into_iter().filter_map(|(variable, flag)| {
            let value = var_os(variable).filter(|value| !value.is_empty())?;
            Some(Self { variable, word: [OsStr::new(flag), &value].join(OsStr::new("=")) })
        });
        let switches = SWITCHES.into_iter().filter(|(variable, _)| is_on(variable));
        let switches = switches.map(|(variable, flag)| Self { variable, word: flag.into() });
        let mut flags: Vec<Self> = values.chain(switches).collect();
        if !flags.is_empty() && Place::find(&Variables::Ours) == Place::Step {
            flags.clear();
        }
        flags
    }
}

/// As `srun` reads it.
fn is_on(variable: &str) -> bool {
    Variables::Ours.raw(variable).is_some_and(|value| {
        value.is_empty()
            || value.eq_ignore_ascii_case("yes")
            || value.parse::<i64>().is_ok_and(|number| number != 0)
    })
}
