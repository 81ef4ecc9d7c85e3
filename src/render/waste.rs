//! The table of `stepctl usage --by-user`: the hours of GPUs, CPUs and memory that each user held,
//! and left unused.

use std::collections::BTreeMap;

use serde::Serialize;
use steprun_discover::accounting::Waste;

use super::columns;
use super::usage::{UNKNOWN, joined};

/// The titles of the table columns for the hours held and left unused, which [`cells`] fills.
pub const COLUMNS: [&str; 6] =
    ["GPU-HOURS", "UNUSED", "CPU-HOURS", "UNUSED", "GIB-HOURS", "UNUSED"];

/// The hours of GPUs, CPUs and memory that one user held and left unused, summed over the user's
/// jobs or steps.
#[derive(Serialize)]
pub struct UserWaste {
    user: String,
    /// How many jobs or steps are summed in this user's hours.
    runs: usize,
    #[serde(flatten)]
    waste: Waste,
}

/// Sums the jobs or steps of each user. The most wasteful user comes first, by unused GPU-hours,
/// then CPU-hours, then memory. Users who are equal in those are ordered by the GPU-hours that they
/// held.
pub fn by_user(runs: impl IntoIterator<Item = (String, Waste)>) -> Vec<UserWaste> {
    let mut sums: BTreeMap<String, (usize, Waste)> = BTreeMap::new();
    for (user, waste) in runs {
        let (count, sum) = sums.entry(user).or_default();
        *count += 1;
        sum.add(&waste);
    }
    let mut users = Vec::new();
    for (user, (runs, waste)) in sums {
        users.push(UserWaste { user, runs, waste });
    }
    users.sort_by(|one, other| {
        let by_hours_held = other.waste.gpu_hours_held.total_cmp(&one.waste.gpu_hours_held);
        one.waste.worst_first(&other.waste).then(by_hours_held)
    });
    users
}

/// Formats a row for each user. `count_title` is `JOBS` or `STEPS`, whichever was summed.
pub fn table(count_title: &str, users: &[UserWaste]) -> String {
    let header: [&str; 8] = joined(&[&["USER", count_title], &COLUMNS]);
    columns(header, users.iter().map(row))
}

fn row(user: &UserWaste) -> [String; 8] {
    joined(&[&[user.user.clone(), user.runs.to_string()], &cells(&user.waste)])
}

/// Returns the hours of GPUs, CPUs and memory held and left unused, as the table cells for the
/// titles in [`COLUMNS`].
pub fn cells(waste: &Waste) -> [String; 6] {
    joined(&[
        &held_and_unused(waste.gpu_hours_held, waste.gpu_hours_unused),
        &held_and_unused(waste.cpu_hours_held, waste.cpu_hours_unused),
        &held_and_unused(waste.memory_gib_hours_held, waste.memory_gib_hours_unused),
    ])
}

fn held_and_unused(held: f64, unused: Option<f64>) -> [String; 2] {
    if held == 0.0 {
        return ["0".into(), "-".into()];
    }
    [hours(held), unused.map_or(UNKNOWN.into(), hours)]
}

fn hours(hours: f64) -> String {
    if hours < 10.0 { format!("{hours:.2}") } else { format!("{hours:.0}") }
}
