//! Works out which node a rank is on, under a launcher, such as `mpirun`, that does not number its
//! nodes.
//!
//! Such a launcher deals ranks to its nodes in turn, in blocks of some size: a node's whole share
//! (block distribution), one rank (cyclic), or a size in between. Each rank and local rank that is
//! seen on this node rules out some block sizes.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use steprun_discover::job::Job;
use steprun_discover::processes::Process;
use steprun_plan::message::{Refusal, counted};

use super::{Launcher, Outer, number, value_in};

/// How long `mpirun` or the like may take to start the node's other ranks.
const PATIENCE: Duration = Duration::from_secs(2);
const LOOK_INTERVAL: Duration = Duration::from_millis(20);

/// What could be worked out about the number of this node among the nodes that `mpirun` or the like
/// has started ranks on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeRank {
    Known(usize),
    /// The node's number is uncertain, because too few of the node's ranks can be seen. This is the
    /// node's number if the ranks were dealt in the largest blocks that fit the ranks seen.
    Likely(usize),
    /// The ranks seen fit no way of dealing the same number of ranks to every node.
    Unknown,
}

/// A process's rank and local rank.
type Ranks = (usize, usize);

impl Outer {
    /// Returns this node's number and the number of nodes, for PyTorch's `GROUP_RANK` and
    /// `GROUP_WORLD_SIZE`. The launch has `size` ranks, of which this node has `here`.
    ///
    /// A node cannot see whether the other nodes have as many ranks as it has. An uneven layout is
    /// still refused by some rank, provided that all ranks know the number of nodes or will compare
    /// their guesses at that number (`is_compared`).
    pub fn node_among_nodes(
        &self,
        job: &Job,
        stated_nodes: Option<usize>,
        (here, size): (usize, usize),
        is_compared: bool,
    ) -> Result<(usize, usize), Refusal> {
        let stated_nodes = self.nodes.or(stated_nodes);
        if let Some(known) = self.node_rank.zip(stated_nodes) {
            return Ok(known);
        } else if here == size {
            return Ok((0, 1));
        } else if let Some(given) = number(&["GROUP_RANK"])?.zip(number(&["GROUP_WORLD_SIZE"])?)
            && job.parent_step.is_none()
        {
            return Ok(given);
        }
        let name = self.launcher.name;
        let nodes = if let Some(nodes) = stated_nodes {
            nodes
        } else if job.nodes * here == size {
            job.nodes
        } else if is_compared {
            size / here
        } else {
            let why = format!("{name} does not say how many there are");
            return Err(cannot_number_nodes(why).detail("give their number with -N"));
        };
        if nodes * here != size {
            let why =
                format!("this one has {here} of {}, and others differ", counted(size, "rank"));
            return Err(cannot_number_nodes(why).detail("give every node the same number of ranks"));
        }
        match self.node_rank.map_or_else(|| self.infer_node_rank(nodes, here), NodeRank::Known) {
            NodeRank::Known(node) => Ok((node, nodes)),
            NodeRank::Likely(_) => {
                let why = format!("rank {} cannot see its node's other ranks in /proc", self.rank);
                Err(cannot_number_nodes(why)
                    .detail(format!("run steprun in the PID namespace of {name}")))
            }
            NodeRank::Unknown => {
                Err(cannot_number_nodes(format!("{name} did not deal the ranks evenly"))
                    .detail("deal them to the nodes in blocks, or in turn"))
            }
        }
    }

    /// Works out this node's number among `nodes` nodes that have `here` ranks each. If this
    /// process's own rank leaves the answer open, the ranks of its sibling processes are read from
    /// `/proc`.
    pub fn infer_node_rank(&self, nodes: usize, here: usize) -> NodeRank {
        let own = (self.rank, self.local_rank.unwrap_or(0));
        let mut found = node_of(&[own], nodes, here);
        if !matches!(found, NodeRank::Likely(_)) {
            return found;
        }
        let Some(daemon) = self.launcher.daemon() else { return found };
        let deadline = Instant::now() + PATIENCE;
        while matches!(found, NodeRank::Likely(_)) && Instant::now() < deadline {
            thread::sleep(LOOK_INTERVAL);
            let siblings = daemon.children().filter_map(|child| self.launcher.ranks_of(&child));
            found = node_of(&siblings.chain([own]).collect::<Vec<_>>(), nodes, here);
        }
        found
    }
}

impl Launcher {
    /// Reads the rank and local rank from the environment of another process that the same `mpirun`
    /// or the like has started.
    fn ranks_of(&self, process: &Process) -> Option<Ranks> {
        // Until a child of `mpirun`'s or another launcher's daemon has called exec, it shows the
        // daemon's variables, which may be those of an enclosing launch.
        if self.runs_as(process) {
            return None;
        }
        let environment = process.environment()?;
        number_in(&environment, self.rank).zip(number_in(&environment, self.local_rank))
    }
}

/// Parses the first of the variables `names` that is set in another process's environment.
fn number_in(environment: &str, names: &[&str]) -> Option<usize> {
    names.iter().find_map(|name| value_in(environment, name))?.parse().ok()
}

fn cannot_number_nodes(why: String) -> Refusal {
    Refusal::bad_launcher(format!("--mpi=torch cannot number the nodes: {why}"))
        .remedy("or export GROUP_RANK and GROUP_WORLD_SIZE to each rank")
}

/// Works out the number of the node that has all the ranks in `seen`.
fn node_of(seen: &[Ranks], nodes: usize, here: usize) -> NodeRank {
    let block_sizes = (1..=here).rev().filter(|&size| here.is_multiple_of(size));
    let mut fitting = block_sizes.filter_map(|size| node_if_dealt_in(size, seen, nodes, here));
    // If nodes have different numbers of ranks, some of a node's ranks can fit one cyclic
    // distribution while the rest fit another. So any distribution but the plain block one is
    // believed only once all the node's ranks have been seen.
    let is_credible = node_if_dealt_in(here, seen, nodes, here).is_some()
        || BTreeSet::from_iter(seen).len() == here;
    match fitting.next() {
        None => NodeRank::Unknown,
        Some(node) if is_credible && fitting.all(|other| other == node) => NodeRank::Known(node),
        Some(node) => NodeRank::Likely(node),
    }
}

/// Returns the node that has the ranks in `seen` if ranks were dealt in blocks of `block`, or
/// `None` if those ranks do not fit such a deal.
fn node_if_dealt_in(block: usize, seen: &[Ranks], nodes: usize, here: usize) -> Option<usize> {
    let (first_rank, _) = seen.first()?;
    let node = first_rank / block % nodes;
    for &(rank, local) in seen {
        if local >= here || rank != (local / block * nodes + node) * block + local % block {
            return None;
        }
    }
    Some(node)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_of_an_uneven_node_are_not_sure_of_different_nodes() {
        let middle_of_2_4_2 = [(2, 0), (3, 1), (4, 2), (5, 3)];
        assert_eq!(node_of(&middle_of_2_4_2, 2, 4), NodeRank::Unknown);
        for some in middle_of_2_4_2.chunks(1).chain(middle_of_2_4_2.chunks(2)) {
            assert!(matches!(node_of(some, 2, 4), NodeRank::Likely(_)), "{some:?}");
        }
    }

    #[test]
    fn no_deal_gives_a_wrong_node_and_a_nodes_ranks_settle_it() {
        for (nodes, here) in (1..=9).flat_map(|nodes| (1..=8usize).map(move |here| (nodes, here))) {
            for at_a_time in (1..=here).filter(|&size| here.is_multiple_of(size)) {
                let mut on_node: Vec<Vec<Ranks>> = vec![Vec::new(); nodes];
                for rank in 0..nodes * here {
                    let ranks = &mut on_node[rank / at_a_time % nodes];
                    ranks.push((rank, ranks.len()));
                }
                for (node, ranks) in on_node.iter().enumerate() {
                    assert_eq!(node_of(ranks, nodes, here), NodeRank::Known(node));
                    for alone in ranks.chunks(1).map(|one| node_of(one, nodes, here)) {
                        let is_open = matches!(alone, NodeRank::Likely(_));
                        assert!(is_open || alone == NodeRank::Known(node));
                    }
                }
            }
        }
    }
}
