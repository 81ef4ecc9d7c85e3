//! Parses the flags that count GPUs: `--gres`, `--gpus` and its relatives, and `--tres-per-task`.

use super::gpu_entry::GpuEntry;
use super::gpu_part::{self, GpuPart};
use super::words::count;
use crate::limits::{MAX_CPUS, MAX_GPUS};

/// How many GPUs a flag asks for: either one count with no type, or a count for each of several
/// types. A count of 0 is left out, so an empty list means no GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuCounts(pub Vec<GpuCount>);

/// A number of GPUs of one type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuCount {
    /// The type of GPU, in lower case. `None` means any type.
    pub kind: Option<String>,
    pub count: usize,
}

impl GpuCounts {
    /// Returns a request for `count` GPUs of any type.
    pub fn any(count: usize) -> Self {
        if count == 0 {
            return Self::default();
        }
        Self(vec![GpuCount { kind: None, count }])
    }

    /// Returns the number of GPUs of all types together.
    pub fn total(&self) -> usize {
        self.0.iter().map(|of_type| of_type.count).sum()
    }

    /// Parses the value of `--gpus` or one of its relatives: `[TYPE:]N,...`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut counts = Self::default();
        for entry in text.split(',') {
            counts.add(GpuEntry::parse_unnamed(entry.trim()))?;
        }
        Ok(counts)
    }

    /// Checks one entry of a list such as `--gpus=a100:2,v100:1`, and adds its GPUs to the counts.
    fn add(&mut self, entry: GpuEntry) -> Result<(), String> {
        if gpu_part::is_fraction(entry.amount) {
            return Err(
                "for part of a GPU, write --gres=gpu:0.25 alone, or --gpu-memory=20G".into()
            );
        }
        if entry.is_all() {
            return Err("for every GPU, write --gres=gpu:all or --gres=gpu:TYPE:all alone".into());
        }
        let count = entry.count_within_limit()?;
        let kind = checked_type(entry)?;
        if self.0.iter().any(|other| other.kind == kind || other.kind.is_none() || kind.is_none()) {
            return Err(
                "the list counts the same GPUs twice; give one count, or one for each type".into(),
            );
        }
        if self.total() + count > MAX_GPUS {
            return Err(format!("the limit is {MAX_GPUS} GPUs"));
        }
        if count > 0 {
            self.0.push(GpuCount { kind, count });
        }
        Ok(())
    }
}

/// Returns the type of GPU in an entry such as `a100:2`, in lower case, or an error if the type is
/// malformed.
fn checked_type(entry: GpuEntry) -> Result<Option<String>, String> {
    match entry.kind {
        Some(kind) if kind.is_empty() || kind.contains(':') => {
            Err(format!("\"{kind}\" is not a type of GPU"))
        }
        kind => Ok(kind.map(str::to_ascii_lowercase)),
    }
}

/// `--gres=gpu[:TYPE]:all`, which asks for every GPU that the step could have on the node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AllGpus {
    /// The type of GPU, in lower case. `None` means any type.
    pub kind: Option<String>,
}

/// What the value of `--gres` asks for.
pub enum Gres {
    /// A number of whole GPUs, from `gpu[:TYPE][:N],...` or `none`.
    Whole(GpuCounts),
    /// A part of one GPU, from `gpu[:TYPE]:FRACTION`. The first field is always a count of 1, and
    /// is there to give the GPU's type.
    Part(GpuCounts, GpuPart),
    All(AllGpus),
}

/// Parses the value of `--gres`.
pub fn parse_gres(text: &str) -> Result<Gres, String> {
    let mut counts = GpuCounts::default();
    if text.eq_ignore_ascii_case("none") {
        return Ok(Gres::Whole(counts));
    }
    let is_one_entry = !text.contains(',');
    for word in text.split(',').map(str::trim) {
        let Some(entry) = GpuEntry::parse(word) else {
            return Err(format!(
                "\"{word}\" is not a resource that steprun has; write gpu[:TYPE][:N] or none"
            ));
        };
        if is_one_entry && entry.is_all() {
            return Ok(Gres::All(AllGpus { kind: checked_type(entry)? }));
        }
        if is_one_entry && gpu_part::is_fraction(entry.amount) {
            counts.add(GpuEntry { amount: "1", ..entry })?;
            return Ok(Gres::Part(counts, gpu_part::parse_fraction(entry.amount)?));
        }
        counts.add(entry)?;
    }
    Ok(Gres::Whole(counts))
}

/// The CPUs and GPUs that `--tres-per-task` gives each task.
#[derive(Default)]
pub struct TresPerTask {
    pub cpus: Option<usize>,
    pub gpus: Option<GpuCounts>,
}

/// Parses `cpu=N,gres/gpu[:TYPE]=N`. Any other resource is an error in a flag (`is_flag`), and is
/// ignored in the job's default, since a job may well have licences or network cards too.
pub fn parse_tres_per_task(text: &str, is_flag: bool) -> Result<TresPerTask, String> {
    let mut tres = TresPerTask::default();
    for word in text.split(',').map(str::trim) {
        if let Some(cpus) = word.strip_prefix("cpu=").or(word.strip_prefix("cpu:")) {
            let cpus = count(cpus, "CPUs", MAX_CPUS)?;
            if tres.cpus.is_some() {
                return Err("the list counts CPUs twice".into());
            }
            tres.cpus = Some(cpus);
        } else if let Some(entry) = GpuEntry::parse(word) {
            tres.gpus.get_or_insert_default().add(entry)?;
        } else if is_flag {
            return Err(format!(
                "\"{word}\" is not a resource that steprun has; write cpu=N or gres/gpu[:TYPE]=N"
            ));
        }
    }
    Ok(tres)
}
