//! Runs `sacct`, and groups its rows into jobs.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::process::{Command, Stdio};

use super::figures;
use super::job::AccountedJob;
use super::row::{FIELDS, Row};

/// Which jobs to ask `sacct` about.
pub enum Query<'a> {
    /// Asks `sacct` for the job with this id, or for all the jobs of an array or a heterogeneous
    /// job.
    Job(&'a str),
    /// Asks `sacct` for every run of any job in the last `seconds`. With no `user`, this covers the
    /// jobs of all the users whom `sacct` lets this user see.
    Since { seconds: u64, user: Option<u32> },
}

/// Why `sacct` gave no answer.
#[derive(Debug)]
pub enum Unavailable {
    NotInstalled,
    /// Slurm's accounting storage is turned off on this cluster.
    Disabled,
    /// `sacct` failed. The text is the last line of its error output.
    Failed(String),
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotInstalled => f.write_str("sacct is not in PATH"),
            Self::Disabled => f.write_str("Slurm's accounting storage is disabled"),
            Self::Failed(cause) => write!(f, "cannot read Slurm's accounting: {cause}"),
        }
    }
}

fn is_sacct_in_path() -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|directory| directory.join("sacct").exists())
}

/// Whether Slurm could have a job with this id: `4711`, `4711_3` or `4711+1`.
pub fn is_job_id(text: &str) -> bool {
    text.splitn(2, ['_', '+'])
        .all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()))
}

pub fn query(query: &Query<'_>) -> Result<Vec<AccountedJob>, Unavailable> {
    // The delimiter between `sacct`'s fields is random because users choose their jobs' names. With
    // a delimiter that they could predict, a name could forge a row.
    let delimiter = format!("|{:08x}|", RandomState::new().hash_one(()) as u32);
    let mut sacct = Command::new("sacct");
    sacct.args(["--noheader", "--parsable2", "--noconvert"]);
    sacct.arg(format!("--delimiter={delimiter}")).arg(format!("--format={FIELDS}"));
    match query {
        Query::Job(id) => {
            sacct.arg(format!("--jobs={id}"));
        }
        Query::Since { seconds, user } => {
            sacct.args(["--duplicates", "--endtime=now"]);
            sacct.arg(format!("--starttime=now-{seconds}"));
            sacct.arg(user.map_or("--allusers".into(), |uid| format!("--user={uid}")));
        }
    }
    sacct.env("SLURM_TIME_FORMAT", "%s").stdin(Stdio::null());
    let output = sacct.output().map_err(|error| match error.kind() {
        ErrorKind::NotFound => Unavailable::NotInstalled,
        // A search of PATH also fails with EACCES if PATH has a directory that this user cannot
        // enter, as is common after `su`.
        ErrorKind::PermissionDenied if !is_sacct_in_path() => Unavailable::NotInstalled,
        _ => Unavailable::Failed(format!("cannot run sacct: {error}")),
    })?;
    let said = String::from_utf8_lossy(&output.stderr);
    if said.contains("accounting storage is disabled") {
        return Err(Unavailable::Disabled);
    }
    if !output.status.success() {
        let cause = said.lines().last().map_or(format!("sacct: {}", output.status), Into::into);
        return Err(Unavailable::Failed(cause));
    }
    Ok(parse(&String::from_utf8_lossy(&output.stdout), &delimiter))
}

/// Parses the output of `sacct`, in which each job's row is followed by the rows of its steps.
pub fn parse(output: &str, delimiter: &str) -> Vec<AccountedJob> {
    let mut rows = output.lines().filter_map(|line| Row::parse(line, delimiter)).peekable();
    let mut jobs = Vec::new();
    while let Some(job) = rows.next() {
        let mut steps = Vec::new();
        while let Some(step) = rows.next_if(|row| row.id.contains('.')) {
            steps.push(step);
        }
        if !job.id.contains('.') {
            jobs.push(figures::of_job(&job, &steps));
        }
    }
    jobs
}
