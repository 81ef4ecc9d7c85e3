//! A launch reads only part of the node's layout, and must carry out the plan of a dry run.

use steprun::message::Level;
use steprun::node::{Node, NodeIndex};
use steprun::plan::{self, Held, NoPlan, Plan};
use steprun::units::CpuSet;

use crate::case::Case;
use crate::common::add;
use crate::random;

/// What discovery leaves of `node`.
fn known_around(node: &Node, wanted: Option<CpuSet>) -> Node {
    let mut known = node.clone();
    if wanted.is_none() {
        (known.sockets, known.numa) = Default::default();
    }
    let wanted = wanted.unwrap_or_default();
    known.l3.retain(|cache| cache.intersects(&wanted));
    known.cores.retain(|core| core.intersects(&wanted));
    let unread = &node.cpus() - &known.cpus();
    known.cores.extend(unread.iter().map(|cpu| CpuSet::from_iter([cpu])));
    known.cores.sort_by_key(CpuSet::first);
    known
}

/// Less what only `--verbose`, `--dry-run` and `--status-fd` show.
fn as_launched(case: &Case, held: &Held) -> Result<Plan, NoPlan> {
    let mut plan = case.plan(held)?;
    plan.notices.retain(|notice| notice.level != Level::Detail);
    plan.tasks.iter_mut().for_each(|task| task.numa.clear());
    Ok(plan)
}

#[test]
fn the_layout_that_a_launch_reads_gives_the_same_plan_as_the_whole() {
    let (mut with_none, mut with_part) = (0, 0);
    for mut rng in random::seeds(3000) {
        let mut case = random::case(&mut rng);
        // A small job, whose GPUs are near CPUs that it does not have.
        if rng.bool() {
            let cpus = Vec::from_iter(case.allocation.cpus.iter());
            case.allocation.cpus = rng.choose_multiple(cpus, 4).into_iter().collect();
            case.allocation.cpu_count = None;
        }
        let mut held = Held::default();
        if let Ok(other) = case.with(&random::flags(&mut rng)).plan(&held) {
            add(&mut held.all, &other.hold);
            held.by_other_users = held.all.clone();
            case.allocation.manager.take_if(|_| rng.bool());
        }
        // One flag or none, since any one is enough to need the layout.
        if rng.bool() {
            case.flags = rng.choice(case.flags.split(' ').collect::<Vec<_>>()).unwrap().into();
            case.allocation.inherited.clear();
        }
        let Ok(request) = case.request() else { continue };
        let wanted = plan::layout_needed(&case.node, &case.allocation, &case.config, &request);
        with_none += usize::from(wanted.is_none());
        let partial = Case { node: known_around(&case.node, wanted.clone()), ..case.clone() };
        with_part += usize::from(wanted.is_some() && partial.node != case.node);
        assert_eq!(as_launched(&partial, &held), as_launched(&case, &held), "{case:?}");
    }
    assert!(with_none > 50 && with_part > 50, "{with_none} {with_part}");
}

#[test]
fn the_cpus_that_order_a_jobs_gpus_are_read_though_they_are_not_its_own() {
    let node = r#"{"version": 1, "cores": ["0", "1", "2", "3", "4", "5"], "l3": ["0-1", "2-3", "4-5"],
        "gpus": [{"cpus": "2-3"}, {"cpus": "4-5"}]}"#;
    let mut case = Case::new(Node::parse(node).unwrap(), "-O -n4 --ntasks-per-gpu=2");
    case.allocation.cpus = "2-3".parse().unwrap();
    let request = case.request().unwrap();
    let wanted = plan::layout_needed(&case.node, &case.allocation, &case.config, &request);
    assert_eq!(wanted, "2-5".parse().ok());
}

#[test]
fn no_more_is_read_than_the_request_turns_on() {
    let needed = |flags| {
        let mut case = Case::example("lab", flags);
        let job = &mut case.allocation;
        (job.nodes, job.cpus, job.gpus) = (1, "0,4".parse().unwrap(), vec![NodeIndex(3)]);
        let request = case.request().unwrap();
        plan::layout_needed(&case.node, &case.allocation, &case.config, &request)
    };
    assert_eq!(needed(""), None);
    // One GPU has no order to be put in.
    assert_eq!(needed("-n2"), "0,4".parse().ok());
    // The node's widest core may be outside the job.
    assert_eq!(needed("--threads-per-core=2"), "0-7".parse().ok());
}
