//! Fuzzes the parser for the output of Slurm's `sacct`, which includes job names that users chose.

use steprun::render::slurm_usage;
use steprun_discover::accounting;

use crate::support::assert_printable;

pub fn sacct(input: &[u8]) {
    let jobs = accounting::parse(&String::from_utf8_lossy(input), "|");
    for job in &jobs {
        assert_printable(&slurm_usage::one_job(job));
    }
    assert_printable(&slurm_usage::ranked_jobs("all", &jobs));
}
