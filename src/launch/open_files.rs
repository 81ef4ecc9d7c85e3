//! The limit on open files: raised for us as far as a step needs, and put back for its tasks.

use anyhow::{Result, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::message::{Refusal, counted};

/// For the ledger, cgroups, signals and whatever we inherited.
const SPARE: u64 = 48;

#[derive(Clone, Copy)]
pub struct OpenFileLimit {
    soft: u64,
    hard: u64,
}

impl OpenFileLimit {
    /// Returns the limit as it was, if it had to be raised.
    pub fn make_room(tasks: usize, per_task: usize) -> Result<Option<Self>> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let needed = (tasks * per_task) as u64 + SPARE;
        if needed > hard {
            let cause = format!(
                "{} need {needed} open files, and the hard limit is {hard}",
                counted(tasks, "task")
            );
            bail!(Refusal::new(cause).remedy(
                "raise it (ulimit -Hn), or use -o out.%t and --input=none in place of -l and -u"
            ));
        }
        if needed * 2 <= soft {
            return Ok(None);
        }
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
        Ok(Some(Self { soft, hard }))
    }

    /// Allocates nothing.
    pub fn restore(self) -> nix::Result<()> {
        setrlimit(Resource::RLIMIT_NOFILE, self.soft, self.hard)
    }
}
