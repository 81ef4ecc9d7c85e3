//! Brings the usage figures of all a step's nodes to one node, which prints the step's `--report`.
//!
//! No node may wait for another node's tasks. Waiting would keep `srun` from seeing a failure, and
//! would never end if the other node had died. So each node leaves its figures in the name service
//! that `srun` runs for MPI programs, and the last node to end collects all the figures.
//!
//! The last node is found by a tournament, so that each node makes only a few requests to `srun`.
//! In each round, two neighbouring groups of nodes each send the node that ended last in the group.
//! The first of the two nodes to arrive drops out, and the second advances to the next round.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::render::step_report::NodeUsage;

/// The name that a node publishes in `srun`'s name service, to tell the step's other nodes that
/// this node is printing the step's `--report`.
const REPORTED: &str = "steprun-reported";

/// What a node publishes when it advances, or drops out, in a round of the tournament that finds
/// the step's last node to end. Of a round's two nodes, only the even-numbered group's publishes
/// this.
const ADVANCES: &[u8] = b"on";
const DROPS_OUT: &[u8] = b"home";

/// How long a node waits for its rival to publish which of them advances, in the tournament that
/// finds the step's last node to end. The rival's tasks have already ended, so the decision should
/// come at once.
const DECISION_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A store in which any node of a step can publish a value under a name, for all nodes to look up.
pub trait NameService {
    fn publish(&mut self, name: &str, value: &[u8]) -> Result<()>;
    fn look_up(&mut self, name: &str) -> Result<Option<Vec<u8>>>;
}

impl NameService for steprun_pmi::Client {
    fn publish(&mut self, name: &str, value: &[u8]) -> Result<()> {
        self.publish_name(name, value)
    }

    fn look_up(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        self.look_up_name(name)
    }
}

/// Publishes `own_usage` as the figures of node number `node` out of `nodes`. If this node is to
/// print the report, returns the figures of every node that has ended. Otherwise returns no figures.
///
/// `ends_all` says that this node's end will have the other nodes' tasks killed. Such a node prints
/// the report itself, because the other nodes may not live to do so.
pub fn collect(
    names: &mut impl NameService,
    node: usize,
    nodes: usize,
    own_usage: &NodeUsage,
    ends_all: bool,
) -> Result<Vec<NodeUsage>> {
    names.publish(&usage_name(node), &serde_json::to_vec(own_usage)?)?;
    let should_print = ends_all || is_last_to_end(names, node, nodes)?;
    if !should_print || names.look_up(REPORTED)?.is_some() {
        return Ok(Vec::new());
    }
    names.publish(REPORTED, b"")?;
    let mut all = Vec::new();
    for other in 0..nodes {
        if let Some(usage) = names.look_up(&usage_name(other))? {
            all.push(serde_json::from_slice(&usage)?);
        }
    }
    Ok(all)
}

fn usage_name(node: usize) -> String {
    format!("steprun-usage-{node}")
}

/// Returns whether `node` is the last of the step's nodes to end, which a knockout tournament among
/// them decides. Once every node has called this function, exactly one node has been given `true`.
fn is_last_to_end(names: &mut impl NameService, node: usize, nodes: usize) -> Result<bool> {
    let mut group_size = 1;
    while group_size < nodes {
        let group = node / group_size;
        let has_rival = rival_of(group) * group_size < nodes;
        if has_rival && !advances(names, group_size, group)? {
            return Ok(false);
        }
        group_size *= 2;
    }
    Ok(true)
}

/// Returns the group of nodes that `group` meets in a round of the tournament that finds the step's
/// last node to end: 0 meets 1, 2 meets 3, and so on.
fn rival_of(group: usize) -> usize {
    group ^ 1
}

/// Plays one round of the tournament that finds the step's last node to end. This node plays for
/// the nodes of `group`, and the result says whether it advances. Two nodes that arrive together
/// may each see the other's arrival, so the node of the even-numbered group decides for both, and
/// publishes its decision.
fn advances(names: &mut impl NameService, group_size: usize, group: usize) -> Result<bool> {
    let rival = rival_of(group);
    names.publish(&format!("steprun-arrived-{group_size}-{group}"), b"")?;
    let has_rival_arrived =
        names.look_up(&format!("steprun-arrived-{group_size}-{rival}"))?.is_some();
    let decision_name = format!("steprun-decided-{group_size}-{}", group / 2);
    if group < rival {
        names.publish(&decision_name, if has_rival_arrived { ADVANCES } else { DROPS_OUT })?;
        return Ok(has_rival_arrived);
    }
    if !has_rival_arrived {
        return Ok(false);
    }
    let deadline = Instant::now() + DECISION_TIMEOUT;
    loop {
        if let Some(rivals_decision) = names.look_up(&decision_name)? {
            return Ok(rivals_decision == DROPS_OUT);
        }
        ensure!(Instant::now() < deadline, "another node has stopped answering");
        std::thread::sleep(POLL_INTERVAL);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::sync::Mutex;

    use super::*;

    /// A stand-in for srun's name service.
    #[derive(Default)]
    struct Names(Mutex<HashMap<String, Vec<u8>>>);

    /// Each request to this stand-in for srun's name service takes a random time, so that nodes
    /// interleave in many ways.
    impl NameService for &Names {
        fn publish(&mut self, name: &str, value: &[u8]) -> Result<()> {
            std::thread::sleep(Duration::from_micros(fastrand::u64(..200)));
            self.0.lock().unwrap().insert(name.into(), value.into());
            Ok(())
        }

        fn look_up(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
            std::thread::sleep(Duration::from_micros(fastrand::u64(..200)));
            Ok(self.0.lock().unwrap().get(name).cloned())
        }
    }

    /// Ends one node's part of a step, and returns how many nodes' figures that node is to print.
    fn end(mut names: &Names, node: usize, nodes: usize, ends_all: bool) -> usize {
        collect(&mut names, node, nodes, &NodeUsage::default(), ends_all).unwrap().len()
    }

    #[test]
    fn of_nodes_that_end_together_exactly_one_prints_and_it_has_all_their_figures() {
        for nodes in (2..=9).cycle().take(80) {
            let names = &Names::default();
            let mut printed: Vec<usize> = std::thread::scope(|scope| {
                let mut threads = Vec::new();
                for node in 0..nodes {
                    threads.push(scope.spawn(move || end(names, node, nodes, false)));
                }
                threads.into_iter().map(|thread| thread.join().unwrap()).collect()
            });
            printed.retain(|&count| count > 0);
            assert_eq!(printed, [nodes]);
        }
    }

    #[test]
    fn no_node_waits_for_one_that_ends_later() {
        let names = &Names::default();
        assert_eq!([3, 0, 4, 2, 1].map(|node| end(names, node, 5, false)), [0, 0, 0, 0, 5]);
    }

    #[test]
    fn a_node_that_ends_the_step_prints_what_there_is_and_no_other_prints() {
        let names = &Names::default();
        let ends = [(0, false), (2, true), (1, true)];
        assert_eq!(ends.map(|(node, ends_all)| end(names, node, 3, ends_all)), [0, 2, 0]);
    }
}
