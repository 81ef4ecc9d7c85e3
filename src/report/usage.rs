//! `--report`: what a step had against what it used, and one line of advice if they are far apart.

use steprun_ledger::{EndedBy, GpuUsage, Usage};
use steprun_plan::message::{counted, printable, ranges};
use steprun_plan::units::Bytes;

pub const UNKNOWN: &str = "unknown";

/// Advice is given where a step used at most this share of what it asked for.
const LITTLE: f64 = 0.25;

/// A shorter run says little of how a program uses CPUs and GPUs.
const TELLING_SECONDS: f64 = 2.0;

/// A GPU that was busy for less than this share of the time was idle.
const IDLE: f64 = 0.01;

/// Whole lines, for standard error.
pub fn text(usage: &Usage) -> String {
    let Usage { step, name, status, .. } = usage;
    let cause = usage.ended_by.map_or(String::new(), |cause| format!(" ({})", ending(cause)));
    let mut text =
        format!("steprun: step {step} ({}) ended with status {status}{cause}\n", printable(name));
    let mut row = |label: &str, value: String| text += &format!("  {label:<7} {value}\n");

    let waited = (usage.waited_seconds >= 0.1).then(|| time(usage.waited_seconds));
    let waited = waited.map_or(String::new(), |time| format!(", after waiting {time}"));
    row("time", time(usage.seconds) + &waited);

    let cpu_time = usage.cpu_seconds.map_or(UNKNOWN.into(), time);
    let efficiency = percent(cpu_efficiency(usage));
    row("CPUs", format!("had {}, efficiency {efficiency}, CPU time {cpu_time}", usage.cpus));

    let limit = usage.memory_limit_bytes.map(|limit| format!("had {}", size(Some(limit))));
    let (limit, peak) = (limit.unwrap_or("no limit".into()), size(usage.peak_memory_bytes));
    let kills = usage.oom_kills.filter(|&kills| kills > 0);
    let kills = kills.map_or(String::new(), |kills| format!(", {kills} killed for lack of it"));
    row("memory", format!("{limit}, peak {peak}{kills}"));

    for gpu in &usage.gpus {
        let (busy, peak) = (percent(gpu.busy), size(gpu.peak_memory_bytes));
        let part =
            gpu.part_bytes.map(|part| format!("had {}, ", size(Some(part)))).unwrap_or_default();
        row(&format!("GPU {}", gpu.index), format!("{part}busy {busy}, peak memory {peak}"));
    }
    advice(usage).into_iter().for_each(|advice| row("advice", advice));
    text
}

pub fn ending(cause: EndedBy) -> &'static str {
    match cause {
        EndedBy::Cancel => "cancelled",
        EndedBy::TimeLimit => "out of time",
        EndedBy::JobTimeLimit => "job out of time",
        EndedBy::Manager => "cancelled by the manager",
        EndedBy::Kill => "killed",
        EndedBy::Signal => "signalled",
    }
}

pub fn cpu_efficiency(usage: &Usage) -> Option<f64> {
    share(usage.cpu_seconds?, usage.seconds * usage.cpus as f64)
}

pub fn share(used: f64, had: f64) -> Option<f64> {
    (had > 0.0).then(|| (used / had).min(1.0))
}

pub fn advice(usage: &Usage) -> Option<String> {
    if usage.oom_kills.is_some_and(|kills| kills > 0) {
        let limit =
            Bytes(usage.memory_limit_bytes.filter(|_| usage.met_memory_limit != Some(false))?);
        return Some(format!(
            "{} was not enough: try --mem={}",
            limit.rounded(),
            tidy(limit.times(2))
        ));
    }
    let peak = usage.gpus.iter().filter_map(|gpu| gpu.peak_memory_bytes).max();
    let part = usage.gpus.iter().filter_map(|gpu| gpu.part_bytes).min();
    if usage
        .gpus
        .iter()
        .any(|gpu| gpu.part_bytes.is_some() && gpu.peak_memory_bytes > gpu.part_bytes)
    {
        return Some(format!(
            "{} was not enough: try --gpu-memory={}",
            size(part),
            with_room(Bytes(peak?))
        ));
    }
    // A step that failed may not have got as far as its real work.
    if usage.has_failed() {
        return None;
    }
    gpu_advice(usage)
        .or_else(|| part_advice(usage))
        .or_else(|| memory_advice(usage))
        .or_else(|| cpu_advice(usage))
}

fn gpu_advice(usage: &Usage) -> Option<String> {
    let idle = usage.gpus.iter().filter(|gpu| gpu.busy.is_some_and(|busy| busy < IDLE));
    let idle: Vec<usize> = idle.map(|gpu| gpu.index.0).collect();
    let (had, used) = (counted(usage.gpus.len(), "GPU"), usage.gpus.len() - idle.len());
    (!idle.is_empty() && usage.seconds >= TELLING_SECONDS)
        .then(|| format!("had {had}, left {} idle: try --gres=gpu:{used}", ranges(idle)))
}

/// A GPU that is busy most of the time has nothing to share, whatever memory is free.
fn part_advice(usage: &Usage) -> Option<String> {
    let had = |gpu: &GpuUsage| gpu.part_bytes.or(gpu.whole_bytes.filter(|_| gpu.busy < Some(0.5)));
    let had = usage.gpus.iter().map(had).collect::<Option<Vec<_>>>()?.into_iter().min()?;
    let peaks = usage.gpus.iter().map(|gpu| gpu.peak_memory_bytes).collect::<Option<Vec<_>>>()?;
    let peak = Bytes(peaks.into_iter().max().filter(|&peak| peak > 0)?);
    let enough = with_room(peak);
    (usage.seconds >= TELLING_SECONDS && enough.times(2).0 <= had).then(|| {
        format!(
            "had {} of GPU memory, used {}: try --gpu-memory={enough}",
            size(Some(had)),
            peak.rounded()
        )
    })
}

/// A quarter more.
fn with_room(peak: Bytes) -> Bytes {
    tidy(Bytes(peak.0.saturating_add(peak.0 / 4)))
}

fn memory_advice(usage: &Usage) -> Option<String> {
    let (limit, peak) = (Bytes(usage.memory_limit_bytes?), Bytes(usage.peak_memory_bytes?));
    let enough = with_room(peak);
    let had = if usage.held_memory { "asked for" } else { "had" };
    (peak.0 as f64 <= limit.0 as f64 * LITTLE && enough.times(2) <= limit)
        .then(|| format!("{had} {}, used {}: try --mem={enough}", limit.rounded(), peak.rounded()))
}

fn cpu_advice(usage: &Usage) -> Option<String> {
    let is_telling = usage.held_cpus && usage.seconds >= TELLING_SECONDS;
    let used = cpu_efficiency(usage).filter(|&share| is_telling && share <= LITTLE)?;
    let (used, tasks) = (used * usage.cpus as f64, usage.tasks.max(1));
    let enough = ((used / tasks as f64).ceil() as usize).max(1);
    // One core of two threads is the least that most sites give.
    (usage.cpus / tasks > enough.max(2))
        .then(|| format!("held {} CPUs, used {used:.1}: try -c{enough}", usage.cpus))
}

/// Rounded up to an amount that a person would type.
fn tidy(amount: Bytes) -> Bytes {
    let unit = if amount > Bytes::mebibytes(900) { 1 << 30 } else { 100 << 20 };
    Bytes(amount.0.div_ceil(unit).max(1).saturating_mul(unit))
}

pub fn percent(share: Option<f64>) -> String {
    share.map_or(UNKNOWN.into(), |share| format!("{:.0}%", share * 100.0))
}

pub fn size(bytes: Option<u64>) -> String {
    bytes.map_or(UNKNOWN.into(), |bytes| Bytes(bytes).rounded())
}

/// `0.25s`, `3m05s`, `26h03m`.
pub fn time(seconds: f64) -> String {
    match seconds as u64 {
        0..60 => format!("{}s", (seconds * 100.0).round() / 100.0),
        whole @ 60..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        whole => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use steprun_plan::node::NodeIndex;

    fn frugal() -> Usage {
        Usage {
            step: "3".into(),
            name: "train".into(),
            seconds: 185.0,
            tasks: 2,
            cpus: 16,
            held_cpus: true,
            cpu_seconds: Some(2664.0),
            memory_limit_bytes: Some(2 << 30),
            held_memory: true,
            peak_memory_bytes: Some(1229 << 20),
            gpus: vec![gpu(0, Some(0.93)), gpu(1, None)],
            ..Usage::default()
        }
    }

    fn gpu(index: usize, busy: Option<f64>) -> GpuUsage {
        GpuUsage {
            index: NodeIndex(index),
            busy,
            peak_memory_bytes: busy.map(|_| 30 << 30),
            ..GpuUsage::default()
        }
    }

    #[test]
    fn the_report_sets_what_was_had_against_what_was_used() {
        let usage = Usage { memory_limit_bytes: Some(100 << 30), waited_seconds: 12.0, ..frugal() };
        let expected = "steprun: step 3 (train) ended with status 0
  time    3m05s, after waiting 12s
  CPUs    had 16, efficiency 90%, CPU time 44m24s
  memory  had 100G, peak 1.2G
  GPU 0   busy 93%, peak memory 30G
  GPU 1   busy unknown, peak memory unknown
  advice  asked for 100G, used 1.2G: try --mem=2G
";
        assert_eq!(text(&usage), expected);
        assert!(include_str!("../../docs/usage.md").contains(expected));
    }

    #[test]
    fn each_large_gap_has_its_advice() {
        for (usage, expected) in [
            (Usage { cpu_seconds: Some(400.0), ..frugal() }, "held 16 CPUs, used 2.2: try -c2"),
            (
                Usage { oom_kills: Some(1), status: 137, ..frugal() },
                "2G was not enough: try --mem=4G",
            ),
            (
                Usage { gpus: vec![gpu(2, Some(0.8)), gpu(3, Some(0.0))], ..frugal() },
                "had 2 GPUs, left 3 idle: try --gres=gpu:1",
            ),
        ] {
            assert_eq!(advice(&usage).as_deref(), Some(expected));
        }
    }

    #[test]
    fn no_advice_rests_on_a_small_gap_an_unknown_or_a_failure() {
        let generous = Usage { memory_limit_bytes: Some(100 << 30), ..frugal() };
        for usage in [
            frugal(),
            Usage { peak_memory_bytes: None, cpu_seconds: None, ..generous.clone() },
            Usage { status: 1, ..generous },
            Usage { cpu_seconds: Some(0.0), held_cpus: false, ..frugal() },
            Usage { cpu_seconds: Some(0.0), seconds: 0.5, ..frugal() },
            Usage { cpu_seconds: Some(0.0), cpus: 4, ..frugal() },
        ] {
            assert_eq!(advice(&usage), None, "{usage:?}");
        }
    }
}
