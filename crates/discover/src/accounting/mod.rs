//! Reads what Slurm's own accounting knows of jobs: what each was allocated, and how much of that
//! it used.

mod figures;
mod job;
mod row;
mod sacct;
mod waste;

pub use self::job::AccountedJob;
pub use self::sacct::{Query, Unavailable, is_job_id, parse, query};
pub use self::waste::{SECONDS_PER_HOUR, Waste, gibibytes, unused};
