//! Reads an HTCondor job. HTCondor describes the slot and the job in two ClassAd files.

use anyhow::{Context as _, Result};
use steprun_plan::units::Bytes;

use crate::fact::Fact;
use crate::job::Context;
use crate::job::grant::Grant;
use crate::job::variables::Variables;

/// Returns the path of the HTCondor slot's ClassAd file. The file is in the job's own scratch
/// directory, so the path identifies the job.
pub fn job_key(variables: &Variables) -> Option<String> {
    variables.get("_CONDOR_MACHINE_AD")
}

pub fn read(context: Context) -> Result<Grant> {
    let variables = context.variables;
    let slot = ClassAd(variables.file("_CONDOR_MACHINE_AD")?.context("no machine ad")?);
    let job = variables.file("_CONDOR_JOB_AD")?.map(ClassAd).and_then(|job| {
        let id = format!("{}.{}", job.text("ClusterId")?.value, job.text("ProcId")?.value);
        Some(Fact::new(id, "ClusterId and ProcId in _CONDOR_JOB_AD"))
    });
    let cpus = slot.amount("Cpus")?.context("_CONDOR_MACHINE_AD names a file that has no Cpus")?;
    let mut grant = Grant {
        job: job.or(slot.text("Name")).or(variables.text("_CONDOR_SLOT")),
        cpu_count: Some(cpus),
        memory: slot.amount("Memory")?.map(|it| it.map(|amount| Bytes::mebibytes(amount as u64))),
        ..Grant::default()
    };
    match slot.text("AssignedGPUs") {
        Some(list) => grant.give_named_gpus(context, list)?,
        None => grant.give_no_gpus("_CONDOR_MACHINE_AD has no AssignedGPUs"),
    }
    Ok(grant)
}

/// The text of a ClassAd file: lines of `Name = value`, where names ignore case.
struct ClassAd(Fact<String>);

impl ClassAd {
    fn text(&self, attribute: &str) -> Option<Fact<String>> {
        let mut pairs = self.0.value.lines().filter_map(|line| line.split_once('='));
        let value = pairs.rfind(|(name, _)| name.trim().eq_ignore_ascii_case(attribute))?.1.trim();
        let source = format!("{attribute} in {}", self.0.source);
        if value == "undefined" {
            return None;
        }
        Some(Fact::new(value.trim_matches('"').to_owned(), source))
    }

    /// Returns a numeric ClassAd attribute, rounded up. A slot can have a fraction of a CPU.
    fn amount(&self, attribute: &str) -> Result<Option<Fact<usize>>> {
        let Some(Fact { value, source }) = self.text(attribute) else { return Ok(None) };
        let amount = value.parse::<f64>().ok().filter(|amount| amount.is_finite() && *amount > 0.0);
        let amount =
            amount.with_context(|| format!("{source} is {value}, not a positive number"))?;
        Ok(Some(Fact::new(amount.ceil() as usize, source)))
    }
}
