//! `stepctl usage`: reports what was held and used, from steprun's usage logs on this node and
//! from Slurm's accounting.

use std::io::Write;

use anyhow::{Result, bail};
use nix::unistd::geteuid;
use serde::Serialize;
use serde_json::json;
use steprun_discover::accounting::{self, AccountedJob, Query, Unavailable, Waste};
use steprun_ledger::{EndedBy, JobLedger, Usage, UsageLog, seconds_since_1970};
use steprun_plan::message::{Notice, Refusal, counted};

use super::selection::parse_user;
use super::{JobFlags, LOGGER, print_json};
use crate::modes::detach::find;
use crate::modes::detach::folder::Ending;
use crate::render::job_usage::{self, JobUsage};
use crate::render::usage::time;
use crate::render::{shell_words, slurm_usage, waste};

/// List ended steps or Slurm jobs, with what they held and used
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    flags: JobFlags,
    /// Show what ended within TIME, such as 7d, 12h or 30m: Slurm's jobs if sacct is installed, and otherwise this machine's steps
    #[arg(long, value_name = "TIME", value_parser = parse_period)]
    #[arg(conflicts_with_all = ["job", "allocation"])]
    since: Option<u64>,
    /// With --since, sum each user's GPU-hours, CPU-hours and memory, held and unused
    #[arg(long, requires = "since")]
    by_user: bool,
    /// Read only steprun's records on this node, and not Slurm's accounting
    #[arg(long)]
    local: bool,
    /// Show only the steps or jobs of this user, given by name or uid
    #[arg(long, value_name = "USER", value_parser = parse_user)]
    user: Option<u32>,
    /// Show only the steps or jobs with this name
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    /// Show only the steps or jobs that failed or were lost
    #[arg(long)]
    failed: bool,
}

/// The output of `--json` for one job: steprun's records of the steps, and Slurm's record of the job.
#[derive(Serialize)]
struct WithSlurmJobs<'a> {
    #[serde(flatten)]
    steps: JobUsage<'a>,
    slurm_jobs: Vec<AdvisedJob<'a>>,
}

/// A job from Slurm's accounting in JSON, with the hours that the job left unused and the advice.
#[derive(Serialize)]
struct AdvisedJob<'a> {
    #[serde(flatten)]
    job: &'a AccountedJob,
    #[serde(flatten)]
    waste: Waste,
    advice: Vec<String>,
}

fn advised(job: &AccountedJob) -> AdvisedJob<'_> {
    AdvisedJob { job, waste: Waste::of(job), advice: slurm_usage::advice(job) }
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        match self.recent_slurm_jobs()? {
            Some((period, jobs)) => self.print_recent_jobs(out, period, &jobs)?,
            None => self.print_job(out)?,
        }
        Ok(0)
    }

    /// Returns the seconds of `--since` and the Slurm jobs that ended in that time. Returns `None`
    /// without `--since`, with `--local`, or if `sacct` is not installed.
    fn recent_slurm_jobs(&self) -> Result<Option<(u64, Vec<AccountedJob>)>> {
        let Some(seconds) = self.since else { return Ok(None) };
        if self.local {
            return Ok(None);
        }
        // sacct treats a start time in 1970 as no start time, so the period is kept well after 1970.
        let seconds = seconds.min(seconds_since_1970() / 2);
        let earliest = seconds_since_1970() - seconds;
        let mut jobs = match accounting::query(&Query::Since { seconds, user: self.user }) {
            Ok(jobs) => jobs,
            Err(Unavailable::NotInstalled) => return Ok(None),
            Err(cause) => bail!(
                Refusal::bad_job(cause.to_string())
                    .remedy("for the steps on this node, add --local")
            ),
        };
        jobs.retain(|job| {
            job.ended >= Some(earliest)
                && job.cpus > 0
                && self.name.as_ref().is_none_or(|name| *name == job.name)
                && (!self.failed || job.has_failed())
        });
        Ok(Some((seconds, worst_first(jobs))))
    }

    fn print_recent_jobs(
        &self,
        out: &mut dyn Write,
        period: u64,
        jobs: &[AccountedJob],
    ) -> Result<()> {
        if self.by_user {
            let runs = jobs.iter().map(|job| (job.user.clone(), Waste::of(job)));
            return self.print_users(out, "jobs", runs);
        }
        if self.flags.common.json {
            let jobs: Vec<AdvisedJob> = jobs.iter().map(advised).collect();
            return print_json(out, &json!({"version": 1, "slurm_jobs": jobs}));
        }
        let subject = format!("the last {}", time(period as f64));
        Ok(out.write_all(slurm_usage::ranked_jobs(&subject, jobs).as_bytes())?)
    }

    /// Prints the hours of GPUs, CPUs and memory that each user held and left unused. `unit` is
    /// `jobs` or `steps`, whichever `runs` contains.
    fn print_users(
        &self,
        out: &mut dyn Write,
        unit: &str,
        runs: impl IntoIterator<Item = (String, Waste)>,
    ) -> Result<()> {
        let users = waste::by_user(runs);
        if self.flags.common.json {
            return print_json(out, &json!({"version": 1, "unit": unit, "users": users}));
        }
        Ok(out.write_all(waste::table(&unit.to_uppercase(), &users).as_bytes())?)
    }

    /// Prints the steps of one job on this node and, with `--job`, Slurm's record of the job.
    fn print_job(&self, out: &mut dyn Write) -> Result<()> {
        let (id, ledger) = self.ledger()?;
        let log = self.chosen_steps(id.as_deref(), &ledger)?;
        if self.by_user {
            return self.print_users(out, "steps", job_usage::waste_of_each(&log.steps));
        }
        let jobs = self.slurm_jobs();
        let steps = JobUsage::new(id.as_deref(), &log);
        if self.flags.common.json {
            let slurm_jobs = jobs.iter().map(advised).collect();
            return print_json(out, &WithSlurmJobs { steps, slurm_jobs });
        }
        let mut text = match &jobs[..] {
            [] => return Ok(out.write_all(steps.text().as_bytes())?),
            [job] => slurm_usage::one_job(job),
            _ => slurm_usage::ranked_jobs(&format!("job {}", id.as_deref().unwrap_or("")), &jobs),
        };
        if !log.steps.is_empty() {
            text += "\nsteprun's records on this node, for ";
            text += &steps.text();
        }
        Ok(out.write_all(text.as_bytes())?)
    }

    /// Returns the id and the ledger of the job to report on. With `--job` the node is not examined,
    /// because the node may be a login node.
    fn ledger(&self) -> Result<(Option<String>, JobLedger)> {
        let Some(id) = &self.flags.job else {
            let job = self.flags.find()?;
            return Ok((job.id, job.ledger));
        };
        let config = self.flags.common.config()?;
        Ok((Some(id.clone()), JobLedger::by_id(config.state_dir.as_deref(), id)?))
    }

    /// Reads the job's usage logs, and keeps the steps that the flags select.
    fn chosen_steps(&self, job: Option<&str>, ledger: &JobLedger) -> Result<UsageLog> {
        let mut log = ledger.usage()?;
        if job.is_none() {
            mark_lost_detached_steps(&mut log.steps);
        }
        let earliest = self.since.map_or(0, |period| seconds_since_1970().saturating_sub(period));
        log.steps.retain(|step| {
            self.user.is_none_or(|uid| uid == step.uid)
                && self.name.as_ref().is_none_or(|name| *name == step.name)
                && (!self.failed || step.has_failed())
                && step.started as f64 + step.seconds >= earliest as f64
        });
        if log.unreadable > 0 {
            let records = counted(log.unreadable, "unreadable record");
            LOGGER.say(&Notice::warning(format!("left out {records}")));
        }
        if log.is_trimmed {
            LOGGER.say(&Notice::warning("the oldest records were dropped to save space"));
        }
        Ok(log)
    }

    /// Returns Slurm's records of the jobs that `--job` names. A failure of `sacct` is only a warning,
    /// because this command may run in an epilog, and Slurm drains a node whose epilog fails.
    fn slurm_jobs(&self) -> Vec<AccountedJob> {
        let Some(id) = &self.flags.job else { return Vec::new() };
        if self.local || !accounting::is_job_id(id) {
            return Vec::new();
        }
        let warning = match accounting::query(&Query::Job(id)) {
            Ok(jobs) if !jobs.is_empty() => return worst_first(jobs),
            Ok(_) => format!("Slurm's accounting has no job {id} that you may see"),
            Err(Unavailable::NotInstalled | Unavailable::Disabled) => return Vec::new(),
            Err(cause) => cause.to_string(),
        };
        LOGGER.say(&Notice::warning(warning));
        Vec::new()
    }
}

/// Marks the calling user's detached steps that left no exit status as lost. If the usage log lacks
/// such a step, because the step was still waiting or had only just started, the step is added to
/// `steps` with no usage.
fn mark_lost_detached_steps(steps: &mut Vec<Usage>) {
    let uid = geteuid().as_raw();
    // A user with no home directory has no detached steps.
    for lost in find::lost(None).unwrap_or_default() {
        let submission = lost.submission.unwrap_or_else(|| lost.folder.unknown_submission());
        let first_later = steps.partition_point(|step| step.started < submission.submitted);
        let mut later = steps[first_later..].iter_mut();
        let record = match later.find(|step| step.step == lost.id && step.uid == uid) {
            Some(record) => record,
            None => {
                let invocation = submission.invocation;
                let command = invocation.as_ref().map(|call| shell_words(&call.command_line()));
                let record = Usage {
                    version: 1,
                    step: lost.id,
                    name: submission.name,
                    command,
                    invocation,
                    uid,
                    started: submission.submitted,
                    ..Usage::default()
                };
                steps.insert(first_later, record);
                &mut steps[first_later]
            }
        };
        record.status = Ending::Lost.status();
        record.ended_by = Some(EndedBy::Lost);
    }
}

/// Sorts jobs so that the most wasteful comes first: by unused GPU-hours, then by unused CPU-hours,
/// and then by unused memory.
fn worst_first(mut jobs: Vec<AccountedJob>) -> Vec<AccountedJob> {
    jobs.sort_by(|one, other| Waste::of(one).worst_first(&Waste::of(other)));
    jobs
}

/// Reads the value of `--since`, such as `7d`, as a number of seconds.
fn parse_period(text: &str) -> Result<u64, &'static str> {
    const UNITS: [(char, u64); 5] =
        [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400), ('w', 604_800)];
    for (letter, seconds) in UNITS {
        if let Some(count) = text.strip_suffix(letter)
            && let Ok(count) = count.parse::<u32>()
        {
            return Ok(u64::from(count) * seconds);
        }
    }
    Err("write a whole number and s, m, h, d or w, as in 7d")
}
