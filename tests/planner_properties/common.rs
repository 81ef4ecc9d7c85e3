//! What the property tests share with the fuzzer.

use std::cell::RefCell;

use clap::{Args, Command, FromArgMatches};
use steprun::spec::PlacementFlags;
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::{Allocation, Enforceable, Held, Plan, Resources};

pub const ANYTHING: Enforceable = Enforceable::EVERYTHING;

/// A manager's job that has the whole node.
pub fn whole_job(node: &Node) -> Allocation {
    Allocation {
        manager: Some("file"),
        cpus: node.cpus(),
        gpus: node.gpu_indices().collect(),
        openable_gpus: node.gpu_indices().collect(),
        ..Allocation::default()
    }
}

pub fn flags(line: &str) -> PlacementFlags {
    thread_local! {
        static PARSER: RefCell<Command> = {
            let command = Command::new("steprun").no_binary_name(true).args_override_self(true);
            PlacementFlags::augment_args(command).into()
        };
    }
    let words = line.split_whitespace();
    let matches = PARSER.with_borrow_mut(|parser| parser.try_get_matches_from_mut(words));
    PlacementFlags::from_arg_matches(&matches.unwrap()).unwrap()
}

pub fn add(sum: &mut Resources, more: &Resources) {
    sum.cpus |= &more.cpus;
    sum.gpus.extend(&more.gpus);
    sum.gpus.sort_unstable();
    sum.memory.0 += more.memory.0;
}

/// Nothing is outside the job, or another step's.
pub fn check_bounds(node: &Node, job: &Allocation, plan: &Plan, held: &Held) {
    let hold = &plan.hold;
    assert!(plan.cpus.is_subset(&job.cpus) && is_within(&plan.gpus, &job.gpus));
    assert!(hold.cpus.is_subset(&job.cpus) && is_within(&hold.gpus, &plan.gpus));
    assert!(hold.cpus.is_empty() || plan.cpus.is_subset(&hold.cpus));
    assert!(plan.cpus.len() <= job.cpu_count.unwrap_or(usize::MAX));
    for others in [&held.all, &held.awaited] {
        assert!(!hold.cpus.intersects(&others.cpus));
        assert!(hold.gpus.iter().all(|gpu| !others.gpus.contains(gpu)));
    }
    if let Some(memory) = job.memory.or(node.memory).filter(|_| hold.memory.0 > 0) {
        assert!(hold.memory.0 <= memory.0 - held.all.memory.0);
    }
    if job.manager.is_none() {
        assert!(!plan.cpus.intersects(&held.by_other_users.cpus));
        assert!(plan.gpus.iter().all(|gpu| !held.by_other_users.gpus.contains(gpu)));
    }
    for task in &plan.tasks {
        assert!(!task.cpus.is_empty() && task.cpus.is_subset(&plan.cpus));
        assert!(is_within(&task.gpus, &plan.gpus));
        assert_eq!(task.gpus.is_empty(), plan.gpus.is_empty());
    }
}

/// Also ascending, with none twice.
pub fn is_within(some: &[NodeIndex], all: &[NodeIndex]) -> bool {
    some.is_sorted_by(|one, next| one < next) && some.iter().all(|gpu| all.contains(gpu))
}
