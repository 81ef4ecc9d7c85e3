//! Fuzzes the parsers for what any user can write to steprun's state directory: the names and
//! contents of the files in which steps record their reservations, and lines of the usage log.

use steprun::render::job_usage::JobUsage;
use steprun::render::step_report::{self, NodeUsage};
use steprun_ledger::{Name, Record, Usage, UsageLog};

use crate::support::assert_printable;

/// Checks that the name of the file that records a step's reservation has only one spelling, so
/// that two files cannot stand for the same step.
pub fn name(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Some(name) = Name::parse(&text) {
        assert_eq!(name.to_string(), text);
        assert!(name.parent().is_none_or(|parent| name.step.starts_with(&format!("{parent}."))));
    }
}

pub fn record(input: &[u8]) {
    if let Some(record) = Record::parse(input) {
        assert_eq!(Record::parse(&serde_json::to_vec(&record).unwrap()), Some(record));
    }
}

pub fn usage_line(input: &[u8]) {
    let Some(step) = Usage::parse(input) else { return };
    let again = Usage::parse(&serde_json::to_vec(&step).unwrap()).unwrap();
    assert_eq!((&again.step, &again.name, again.cpus), (&step.step, &step.name, step.cpus));
    let node = NodeUsage { usage: step.clone(), ..NodeUsage::default() };
    assert_printable(&step_report::text(&step.step, &[node.clone()], 1));
    assert_printable(&step_report::text(&step.step, &[node.clone(), node], 2));
    let log = UsageLog { steps: vec![step, again], ..UsageLog::default() };
    let job = JobUsage::new(Some("7"), &log);
    assert_printable(&job.text());
    let total = &serde_json::to_value(&job).unwrap()["total"];
    assert!(total["seconds"].is_number() && total["cpu_seconds_had"].is_number(), "{total}");
}
