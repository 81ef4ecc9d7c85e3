//! How many GPUs, of which types: `--gres`, the `--gpus` flags and `--tres-per-task`.

use super::gpu_part::{GpuPart, fraction};
use super::words::{count, is_decimal, number};
use crate::limits::{MAX_CPUS, MAX_GPUS};

/// Either one count with no type, or counts of different types. No count is 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuCounts(pub Vec<GpuCount>);

/// So many GPUs of one type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuCount {
    /// In lower case. `None` is any type.
    pub kind: Option<String>,
    pub count: usize,
}

impl GpuCounts {
    pub fn any(count: usize) -> Self {
        Self((count > 0).then_some(GpuCount { kind: None, count }).into_iter().collect())
    }

    pub fn total(&self) -> usize {
        self.0.iter().map(|of_type| of_type.count).sum()
    }

    /// `[TYPE:]N,...`
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut counts = Self::default();
        for entry in text.split(',').map(str::trim) {
            let typed = entry.rsplit_once(':').map(|(kind, count)| (Some(kind), count));
            let (kind, count) = typed.unwrap_or((None, entry));
            counts.add(kind, count)?;
        }
        Ok(counts)
    }

    fn add(&mut self, kind: Option<&str>, count: &str) -> Result<(), String> {
        if fraction(count).is_some() {
            return Err(
                "for part of a GPU, write --gres=gpu:0.25 alone, or --gpu-memory=20G".into()
            );
        }
        let count = number(count, "GPUs", MAX_GPUS)?;
        if let Some(kind) = kind.filter(|kind| kind.is_empty() || kind.contains(':')) {
            return Err(format!("\"{kind}\" is not a type of GPU"));
        }
        let kind = kind.map(str::to_ascii_lowercase);
        if self.0.iter().any(|other| other.kind == kind || other.kind.is_none() || kind.is_none()) {
            return Err(
                "it counts the same GPUs twice; give one count, or one for each type".into()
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

    /// What follows `gpu` in `gpu[:TYPE][:N]`.
    fn add_gres(&mut self, rest: &str) -> Result<(), String> {
        let Some((kind, last)) = rest.rsplit_once([':', '=']) else { return self.add(None, "1") };
        match kind.strip_prefix(':') {
            Some(kind) => self.add(Some(kind), last),
            // Types such as 1g.5gb and 2080ti begin with a digit too.
            None if is_decimal(last.trim_start_matches('-').trim_end_matches(['k', 'K'])) => {
                self.add(None, last)
            }
            None if fraction(last).is_some() => self.add(None, last),
            None => self.add(Some(last), "1"),
        }
    }
}

/// What follows the name, if `entry` is about GPUs.
fn after_gpu(entry: &str) -> Option<&str> {
    let name = entry.strip_prefix("gres/").or(entry.strip_prefix("gres:")).unwrap_or(entry);
    name.strip_prefix("gpu").filter(|rest| rest.is_empty() || rest.starts_with([':', '=']))
}

/// `none`, `gpu[:TYPE][:N],...`, or `gpu[:TYPE]:FRACTION`, which is a part of one GPU.
pub fn gres(text: &str) -> Result<(GpuCounts, Option<GpuPart>), String> {
    let split = text.rsplit_once(':').filter(|_| !text.contains(','));
    match split.and_then(|(name, last)| Some((name, fraction(last)?))) {
        Some((name, part)) => Ok((whole(&format!("{name}:1"))?, Some(part?))),
        None => Ok((whole(text)?, None)),
    }
}

fn whole(text: &str) -> Result<GpuCounts, String> {
    let mut counts = GpuCounts::default();
    if text.eq_ignore_ascii_case("none") {
        return Ok(counts);
    }
    for entry in text.split(',').map(str::trim) {
        counts.add_gres(after_gpu(entry).ok_or_else(|| {
            format!("\"{entry}\" is not a resource that steprun has; write gpu[:TYPE][:N] or none")
        })?)?;
    }
    Ok(counts)
}

#[derive(Default)]
pub struct PerTask {
    pub cpus: Option<usize>,
    pub gpus: Option<GpuCounts>,
}

/// `cpu=N,gres/gpu[:TYPE]=N`. The job may also have other resources; a flag may not ask for them.
pub fn per_task(text: &str, asked: bool) -> Result<PerTask, String> {
    let mut tres = PerTask::default();
    for entry in text.split(',').map(str::trim) {
        if let Some(cpus) = entry.strip_prefix("cpu=").or(entry.strip_prefix("cpu:")) {
            if tres.cpus.replace(count(cpus, "CPUs", MAX_CPUS)?).is_some() {
                return Err("it counts CPUs twice".into());
            }
        } else if let Some(rest) = after_gpu(entry) {
            tres.gpus.get_or_insert_default().add_gres(rest)?;
        } else if asked {
            return Err(format!(
                "\"{entry}\" is not a resource that steprun has; write cpu=N or gres/gpu[:TYPE]=N"
            ));
        }
    }
    Ok(tres)
}
