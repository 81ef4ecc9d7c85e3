//! The text that `stepctl usage` prints for jobs that it has read from Slurm's accounting.

use steprun_plan::message::{counted, printable};
use steprun_plan::units::Bytes;

use super::advice::IDLE;
use super::job_advice::{JobUse, Use};
use super::usage::{UNKNOWN, joined, labelled, percent, share, size, time};
use super::{columns, waste};
use steprun_discover::accounting::{AccountedJob, Waste};

/// The most jobs that the table of `stepctl usage` lists, so that the text is short enough for a
/// mail.
const MAX_ROWS: usize = 50;

/// Formats what one job held and what the job used, followed by advice on the job's request.
pub fn one_job(job: &AccountedJob) -> String {
    let heading = format!("job {} ({}) of {}: {}", job.job, job.name, job.user, job.state);
    let mut text = printable(&heading) + "\n";
    if job.cpus == 0 {
        return text + "  It has held nothing.\n";
    }
    let limit = job.time_limit_seconds.map(|limit| format!(" of {}", time(limit as f64)));
    text += &labelled(
        "time",
        &format!(
            "{}{} on {}, after waiting {}",
            time(job.seconds),
            limit.unwrap_or_default(),
            counted(job.nodes, "node"),
            time(job.waited_seconds)
        ),
    );
    let efficiency = job.cpu_seconds.and_then(|used| share(used, job.seconds * job.cpus as f64));
    let cpu_time = job.cpu_seconds.map_or(UNKNOWN.into(), time);
    let cpus =
        format!("held {}, efficiency {}, CPU time {cpu_time}", job.cpus, percent(efficiency));
    text += &labelled("CPUs", &cpus);

    let held = match memory_per_node(job) {
        Some(memory) => format!("held {} a node", memory.rounded()),
        None => "no limit".into(),
    };
    text += &labelled("memory", &format!("{held}, peak {}", size(job.node_peak_memory_bytes)));
    if job.gpus > 0 {
        let busy = match gpu_load(job) {
            Some(load) => format!("at most {}", percent(Some(load))),
            None => UNKNOWN.into(),
        };
        let peak = size(job.gpu_peak_memory_bytes);
        text += &labelled("GPUs", &format!("held {}, busy {busy}, peak memory {peak}", job.gpus));
    }
    for line in advice(job) {
        text += &labelled("advice", &line);
    }
    text
}

/// Formats a table of `jobs`, which are sorted with the most wasteful first. Above the table is
/// the advice for the first job that gets any.
pub fn ranked_jobs(subject: &str, jobs: &[AccountedJob]) -> String {
    let failed = jobs.iter().filter(|job| job.has_failed()).count();
    let mut text = format!("{subject}: {}, {failed} failed\n", counted(jobs.len(), "job"));
    if jobs.is_empty() {
        return text;
    }
    for job in jobs {
        let lines = advice(job);
        for line in &lines {
            text += &labelled("advice", &format!("job {}: {line}", printable(&job.job)));
        }
        if !lines.is_empty() {
            break;
        }
    }
    if jobs.len() > MAX_ROWS {
        text += &format!("\nThe {MAX_ROWS} that left the most unused; --json has them all:");
    }
    let header: [&str; 11] =
        joined(&[&["JOB", "USER", "STATE", "TIME"], &waste::COLUMNS, &["NAME"]]);
    text + "\n" + &columns(header, jobs.iter().take(MAX_ROWS).map(row))
}

fn row(job: &AccountedJob) -> [String; 11] {
    let identity = [job.job.clone(), job.user.clone(), job.state.clone(), time(job.seconds)];
    joined(&[&identity, &waste::cells(&Waste::of(job)), &[format!("{:.40}", job.name)]])
}

fn memory_per_node(job: &AccountedJob) -> Option<Bytes> {
    job.memory_bytes.map(|bytes| Bytes(bytes / job.nodes.max(1) as u64))
}

/// Returns an upper bound on the mean load of the job's GPUs, from 0 to 1.
fn gpu_load(job: &AccountedJob) -> Option<f64> {
    share(job.gpu_seconds_at_most?, job.seconds * job.gpus as f64)
}

/// Returns the lines of advice on what the job requests from Slurm.
pub fn advice(job: &AccountedJob) -> Vec<String> {
    let nodes = job.nodes.max(1);
    let mut usage = JobUse {
        is_slurm: true,
        seconds: job.seconds,
        has_failed: job.has_failed(),
        tasks: job.tasks.div_ceil(nodes),
        ..JobUse::default()
    };
    // Only the job's state shows that the job's own limit was too low. An out-of-memory kill in
    // one step may have been caused by that step's smaller --mem.
    if job.state == "OUT_OF_MEMORY" {
        usage.exhausted_memory = memory_per_node(job);
    }
    if let (Some(had), Some(peak)) = (memory_per_node(job), job.node_peak_memory_bytes)
        && !job.ran_out_of_memory
    {
        usage.memory = Some(Use { had, used: Bytes(peak) });
    }
    if let Some(cpu_seconds) = job.cpu_seconds {
        let used = cpu_seconds / job.seconds.max(1.0) / nodes as f64;
        usage.cpus = Some(Use { had: job.cpus / nodes, used });
    }
    // Slurm adds up the loads of a task's GPUs, so one busy GPU looks like several that are barely
    // used. Advice is therefore given only if all the GPUs were idle.
    if gpu_load(job).is_some_and(|load| load < IDLE) {
        usage.gpus = Some(Use { had: job.gpus.div_ceil(nodes), used: 0 });
    }
    usage.advice()
}
