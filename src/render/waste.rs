//! `stepctl usage --by-user`: who held the most and left it unused.

use std::collections::BTreeMap;

use serde::Serialize;

use super::columns;
use super::usage::UNKNOWN;
use steprun_discover::accounting::Waste;

pub const HEADER: [&str; 6] = ["GPU-HOURS", "UNUSED", "CPU-HOURS", "UNUSED", "GIB-HOURS", "UNUSED"];

#[derive(Serialize)]
pub struct UserWaste {
    user: String,
    /// How many jobs, or how many steps.
    runs: usize,
    #[serde(flatten)]
    waste: Waste,
}

/// Sums the runs of each user, and puts the most wasteful user first.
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
    users.sort_by(|one, other| one.waste.worst_first(&other.waste));
    users
}

/// `runs` is the title of the column that counts them.
pub fn table(runs: &str, users: &[UserWaste]) -> String {
    let [a, b, c, d, e, f] = HEADER;
    columns(["USER", runs, a, b, c, d, e, f], users.iter().map(row))
}

fn row(user: &UserWaste) -> [String; 8] {
    let [a, b, c, d, e, f] = cells(&user.waste);
    [user.user.clone(), user.runs.to_string(), a, b, c, d, e, f]
}

/// The cells under [`HEADER`].
pub fn cells(waste: &Waste) -> [String; 6] {
    let [a, b] = held_and_unused(waste.gpu_hours_held, waste.gpu_hours_unused);
    let [c, d] = held_and_unused(waste.cpu_hours_held, waste.cpu_hours_unused);
    let [e, f] = held_and_unused(waste.memory_gib_hours_held, waste.memory_gib_hours_unused);
    [a, b, c, d, e, f]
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
