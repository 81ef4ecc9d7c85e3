//! Bringing the usage of all a step's nodes to one of them, which prints the one report.
//!
//! No node may wait for another's tasks: it would keep `srun` from seeing a failure, and would wait
//! for ever for a node that has died. So each node leaves its figures in the name service that
//! `srun` has for MPI programs, and the last node to end collects them.
//!
//! The last is found by a tournament, so that each node costs `srun` only a few requests. In a
//! round, two neighbouring groups of nodes each send the node that ended last in them. The first to
//! arrive goes home, and the second goes on to the next round.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::step_report::NodeUsage;

/// Published by the node that prints the report.
const REPORTED: &str = "steprun-reported";

const GOES_ON: &[u8] = b"on";
const GOES_HOME: &[u8] = b"home";

/// How long a node waits for the word that another node, whose tasks have ended, is about to publish.
const PATIENCE: Duration = Duration::from_secs(30);
const LOOK_INTERVAL: Duration = Duration::from_millis(20);

/// Values that any node can publish under a name, and that all can then look up.
pub trait NameService {
    fn publish(&mut self, name: &str, value: &[u8]) -> Result<()>;
    fn look_up(&mut self, name: &str) -> Result<Option<Vec<u8>>>;
}

impl NameService for crate::pmi::Client {
    fn publish(&mut self, name: &str, value: &[u8]) -> Result<()> {
        self.publish_name(name, value)
    }

    fn look_up(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        self.look_up_name(name)
    }
}

/// Returns the figures of the nodes that have ended if this node is to print the report, and else
/// none. A node that `ends_all` is about to have the others killed, so it does not leave it to them.
pub fn gather(
    names: &mut impl NameService,
    (node, nodes): (usize, usize),
    ours: &NodeUsage,
    ends_all: bool,
) -> Result<Vec<NodeUsage>> {
    names.publish(&usage_name(node), &serde_json::to_vec(ours)?)?;
    let is_ours_to_print = ends_all || is_last(names, node, nodes)?;
    if !is_ours_to_print || names.look_up(REPORTED)?.is_some() {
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

/// True on exactly one node, once all have called it.
fn is_last(names: &mut impl NameService, node: usize, nodes: usize) -> Result<bool> {
    let mut group_size = 1;
    while group_size < nodes {
        let group = node / group_size;
        let has_rival = (group ^ 1) * group_size < nodes;
        if has_rival && !goes_on(names, group_size, group)? {
            return Ok(false);
        }
        group_size *= 2;
    }
    Ok(true)
}

/// Two nodes that arrive together may each see the other. The one of the even group then goes on,
/// and so it tells the other what it has decided.
fn goes_on(names: &mut impl NameService, group_size: usize, group: usize) -> Result<bool> {
    let rival = group ^ 1;
    names.publish(&format!("steprun-arrived-{group_size}-{group}"), b"")?;
    let has_rival_arrived =
        names.look_up(&format!("steprun-arrived-{group_size}-{rival}"))?.is_some();
    let decision = format!("steprun-decided-{group_size}-{}", group / 2);
    if group < rival {
        names.publish(&decision, if has_rival_arrived { GOES_ON } else { GOES_HOME })?;
        return Ok(has_rival_arrived);
    }
    if !has_rival_arrived {
        return Ok(false);
    }
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(word) = names.look_up(&decision)? {
            return Ok(word == GOES_HOME);
        }
        ensure!(Instant::now() < deadline, "another node has stopped answering");
        std::thread::sleep(LOOK_INTERVAL);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::sync::Mutex;

    use super::*;

    #[derive(Default)]
    struct Names(Mutex<HashMap<String, Vec<u8>>>);

    /// Each request takes a random time, so that the nodes' requests interleave in many ways.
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

    /// How many nodes' figures this node is to print.
    fn end(mut names: &Names, node: usize, nodes: usize, ends_all: bool) -> usize {
        gather(&mut names, (node, nodes), &NodeUsage::default(), ends_all).unwrap().len()
    }

    #[test]
    fn of_nodes_that_end_together_exactly_one_prints_and_it_has_all_their_figures() {
        for nodes in (2..=9).cycle().take(80) {
            let names = &Names::default();
            let mut printed: Vec<usize> = std::thread::scope(|scope| {
                let start = |node| scope.spawn(move || end(names, node, nodes, false));
                let threads = Vec::from_iter((0..nodes).map(start));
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
