//! Advice on what a step asks for, where that is far from what it used.

use steprun_ledger::{GpuUsage, Usage};
use steprun_plan::message::{counted, ranges};
use steprun_plan::units::Bytes;

use super::usage::{cpu_efficiency, size};

/// Advice is given where a step used at most this share of what it asked for.
pub const LITTLE: f64 = 0.25;

/// A shorter run says little of how a program uses CPUs and GPUs.
pub const TELLING_SECONDS: f64 = 2.0;

/// A GPU that was busy for less than this share of the time was idle.
pub const IDLE: f64 = 0.01;

/// The most pressing advice for the step, if there is any.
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

pub fn is_idle(gpu: &GpuUsage) -> bool {
    gpu.busy.is_some_and(|busy| busy < IDLE)
}

fn gpu_advice(usage: &Usage) -> Option<String> {
    let idle = usage.gpus.iter().filter(|gpu| is_idle(gpu));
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

/// The limit to ask for instead, if `limit` is far above `peak`.
pub fn smaller_memory(limit: Bytes, peak: Bytes) -> Option<Bytes> {
    let enough = with_room(peak);
    (peak.0 as f64 <= limit.0 as f64 * LITTLE && enough.times(2) <= limit).then_some(enough)
}

fn memory_advice(usage: &Usage) -> Option<String> {
    let limit = Bytes(usage.memory_limit_bytes?);
    let peak = Bytes(usage.peak_memory_bytes?);
    let enough = smaller_memory(limit, peak)?;
    let had = if usage.held_memory { "asked for" } else { "had" };
    Some(format!("{had} {}, used {}: try --mem={enough}", limit.rounded(), peak.rounded()))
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
pub fn tidy(amount: Bytes) -> Bytes {
    let unit = if amount > Bytes::mebibytes(900) { 1 << 30 } else { 100 << 20 };
    Bytes(amount.0.div_ceil(unit).max(1).saturating_mul(unit))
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
