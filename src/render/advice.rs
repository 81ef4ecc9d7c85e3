//! Advice on a step's flags, for a step that asked for much more or less than it used.

use steprun_ledger::{GpuUsage, Usage};
use steprun_plan::message::{counted, ranges};
use steprun_plan::units::Bytes;

use super::usage::{cpu_efficiency, size};

/// A step is advised to ask for less of a resource if it used at most this share of the resource.
pub const LITTLE: f64 = 0.25;

/// The shortest run, in seconds, for which advice is given on a program's use of CPUs and GPUs.
pub const TELLING_SECONDS: f64 = 2.0;

/// A GPU counts as idle if it was busy for less than this share of the step's time.
pub const IDLE: f64 = 0.01;

/// A GPU that was busy for at least this share of the step's time has no time to spare for other
/// steps, however much of its memory was free.
const TOO_BUSY_TO_SHARE: f64 = 0.5;

/// Returns the most pressing piece of advice on the step's flags, if there is any.
pub fn advice(usage: &Usage) -> Option<String> {
    if usage.oom_kills.is_some_and(|kills| kills > 0) {
        return more_memory(usage);
    }
    if usage.gpus.iter().any(exceeded_its_part) {
        return more_gpu_memory(usage);
    }
    // A step that failed may not have got as far as its real work.
    if usage.has_failed() {
        return None;
    }
    fewer_gpus(usage)
        .or_else(|| less_gpu_memory(usage))
        .or_else(|| less_memory(usage))
        .or_else(|| fewer_cpus(usage))
}

/// Whether the GPU's load was measured, and was below [`IDLE`].
pub fn is_idle(gpu: &GpuUsage) -> bool {
    gpu.busy.is_some_and(|busy| busy < IDLE)
}

/// Whether the step used more of the GPU's memory than it had asked for with `--gpu-memory`.
fn exceeded_its_part(gpu: &GpuUsage) -> bool {
    gpu.part_bytes.is_some() && gpu.peak_memory_bytes > gpu.part_bytes
}

/// Advice for a step in which the kernel's OOM killer killed a process.
fn more_memory(usage: &Usage) -> Option<String> {
    // If the job or the node ran out of memory first, a higher `--mem` would not help.
    if usage.met_memory_limit == Some(false) {
        return None;
    }
    let limit = Bytes(usage.memory_limit_bytes?);
    Some(format!("{} was not enough: try --mem={}", limit.rounded(), tidy(limit.times(2))))
}

/// Advice for a step that used more GPU memory than its `--gpu-memory`.
fn more_gpu_memory(usage: &Usage) -> Option<String> {
    let peak = usage.gpus.iter().filter_map(|gpu| gpu.peak_memory_bytes).max()?;
    let part = usage.gpus.iter().filter_map(|gpu| gpu.part_bytes).min();
    Some(format!("{} was not enough: try --gpu-memory={}", size(part), with_room(Bytes(peak))))
}

/// Advice for a step that left some of its GPUs idle.
fn fewer_gpus(usage: &Usage) -> Option<String> {
    let idle: Vec<usize> =
        usage.gpus.iter().filter(|gpu| is_idle(gpu)).map(|gpu| gpu.index.0).collect();
    if idle.is_empty() || usage.seconds < TELLING_SECONDS {
        return None;
    }
    let had = counted(usage.gpus.len(), "GPU");
    let used = usage.gpus.len() - idle.len();
    Some(format!("had {had}, left {} idle: try --gres=gpu:{used}", ranges(idle)))
}

/// Advice for a step that would fit in half of the GPU memory that it had.
fn less_gpu_memory(usage: &Usage) -> Option<String> {
    let mut had = u64::MAX;
    let mut peak = 0;
    for gpu in &usage.gpus {
        had = had.min(shareable_bytes(gpu)?);
        peak = peak.max(gpu.peak_memory_bytes?);
    }
    let enough = with_room(Bytes(peak));
    if peak == 0 || usage.seconds < TELLING_SECONDS || enough.times(2).0 > had {
        return None;
    }
    let had = Bytes(had).rounded();
    let used = Bytes(peak).rounded();
    Some(format!("had {had} of GPU memory, used {used}: try --gpu-memory={enough}"))
}

/// The bytes of the GPU's memory that the step had. `None` if the size is not known, or if the
/// step had the whole GPU and kept the GPU too busy to share.
fn shareable_bytes(gpu: &GpuUsage) -> Option<u64> {
    if gpu.part_bytes.is_some() {
        return gpu.part_bytes;
    }
    if gpu.busy.is_some_and(|busy| busy >= TOO_BUSY_TO_SHARE) { None } else { gpu.whole_bytes }
}

/// Returns the memory limit to ask for in place of `limit`, if `limit` is far above `peak`.
pub fn smaller_memory(limit: Bytes, peak: Bytes) -> Option<Bytes> {
    let enough = with_room(peak);
    let used_little = peak.0 as f64 <= limit.0 as f64 * LITTLE;
    if used_little && enough.times(2) <= limit { Some(enough) } else { None }
}

/// Advice for a step whose peak of memory was far below its limit.
fn less_memory(usage: &Usage) -> Option<String> {
    let limit = Bytes(usage.memory_limit_bytes?);
    let peak = Bytes(usage.peak_memory_bytes?);
    let enough = smaller_memory(limit, peak)?;
    let had = if usage.held_memory { "asked for" } else { "had" };
    Some(format!("{had} {}, used {}: try --mem={enough}", limit.rounded(), peak.rounded()))
}

/// Advice for a step that held CPUs and left most of them idle.
fn fewer_cpus(usage: &Usage) -> Option<String> {
    let efficiency = cpu_efficiency(usage)?;
    if !usage.held_cpus || usage.seconds < TELLING_SECONDS || efficiency > LITTLE {
        return None;
    }
    let used = efficiency * usage.cpus as f64;
    let tasks = usage.tasks.max(1);
    let enough = ((used / tasks as f64).ceil() as usize).max(1);
    // Most sites give a task at least one core of two threads, so two CPUs are never too many.
    if usage.cpus / tasks <= enough.max(2) {
        return None;
    }
    Some(format!("held {} CPUs, used {used:.1}: try -c{enough}", usage.cpus))
}

/// The amount of memory to ask for after a peak of `peak`: a quarter more, rounded up.
fn with_room(peak: Bytes) -> Bytes {
    tidy(Bytes(peak.0.saturating_add(peak.0 / 4)))
}

/// Rounds an amount of memory up to a figure that a person would type: whole gibibytes, or
/// hundreds of mebibytes for a small amount.
pub fn tidy(amount: Bytes) -> Bytes {
    let unit = if amount > Bytes::mebibytes(900) { 1 << 30 } else { 100 << 20 };
    Bytes(amount.0.div_ceil(unit).max(1).saturating_mul(unit))
}

#[cfg(test)]
mod tests {
    use super::*;
    use steprun_plan::node::NodeIndex;

    /// The usage of a step that used nearly all that it asked for.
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
