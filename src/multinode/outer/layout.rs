//! Which node a rank is on, under a launcher that does not number its nodes.
//!
//! Such a launcher deals ranks to its nodes in turn, some number at a time: a node's whole share
//! (block), one (cyclic), or a number between. Each rank that we know of rules some numbers out.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use steprun_discover::job::Job;
use steprun_discover::processes::Process;
use steprun_plan::message::{Refusal, counted};

use super::{Launcher, Outer, number, value_in};

/// How long the launcher may take to start the node's other ranks.
const PATIENCE: Duration = Duration::from_secs(2);
const LOOK_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeRank {
    Known(usize),
    /// Too few ranks can be seen to be sure. This is by the deal in the largest blocks that fits.
    Likely(usize),
    /// No even deal fits.
    Unknown,
}

/// A process's rank and local rank.
type Ranks = (usize, usize);

impl Outer {
    /// `GROUP_RANK` and `GROUP_WORLD_SIZE`, for one of `size` ranks of which this node has `here`.
    ///
    /// One node cannot see that the others differ from it. But where all know the number of nodes,
    /// or compare their guesses at it (`is_compared`), some rank refuses an uneven layout.
    pub fn node_among_nodes(
        &self,
        job: &Job,
        stated_nodes: Option<usize>,
        (here, size): (usize, usize),
        is_compared: bool,
    ) -> Result<(usize, usize), Refusal> {
        let stated_nodes = self.nodes.or(stated_nodes);
        let exported = || Ok(number(&["GROUP_RANK"])?.zip(number(&["GROUP_WORLD_SIZE"])?));
        if let Some(known) = self.node_rank.zip(stated_nodes) {
            return Ok(known);
        } else if here == size {
            return Ok((0, 1));
        } else if let Some(given) = exported()?.filter(|_| job.parent_step.is_none()) {
            return Ok(given);
        }
        let name = self.launcher.name;
        let unknown = |why: String| {
            Refusal::bad_launcher(format!("--mpi=torch cannot number the nodes: {why}"))
                .remedy("or export GROUP_RANK and GROUP_WORLD_SIZE to each rank")
        };
        let of_job = Some(job.nodes).filter(|nodes| nodes * here == size);
        let Some(nodes) = stated_nodes.or(of_job).or(is_compared.then_some(size / here)) else {
            let why = format!("{name} does not say how many there are");
            return Err(unknown(why).detail("give their number with -N"));
        };
        if nodes * here != size {
            let why =
                format!("this one has {here} of {}, and others differ", counted(size, "rank"));
            return Err(unknown(why).detail("give every node the same number of ranks"));
        }
        match self.node_rank.map_or_else(|| self.infer_node_rank(nodes, here), NodeRank::Known) {
            NodeRank::Known(node) => Ok((node, nodes)),
            NodeRank::Likely(_) => {
                let why = format!("rank {} cannot see its node's other ranks in /proc", self.rank);
                Err(unknown(why).detail(format!("run steprun in the PID namespace of {name}")))
            }
            NodeRank::Unknown => Err(unknown(format!("{name} did not deal the ranks evenly"))
                .detail("deal them to the nodes in blocks, or in turn")),
        }
    }

    /// Among `nodes` that have `here` ranks each.
    pub fn infer_node_rank(&self, nodes: usize, here: usize) -> NodeRank {
        let own = (self.rank, self.local_rank.unwrap_or(0));
        let mut found = node_of(&[own], nodes, here);
        let is_open = |found| matches!(found, NodeRank::Likely(_));
        let Some(daemon) = is_open(found).then(|| self.launcher.daemon()).flatten() else {
            return found;
        };
        let deadline = Instant::now() + PATIENCE;
        while is_open(found) && Instant::now() < deadline {
            thread::sleep(LOOK_INTERVAL);
            let siblings = daemon.children().filter_map(|child| self.launcher.ranks_of(&child));
            found = node_of(&siblings.chain([own]).collect::<Vec<_>>(), nodes, here);
        }
        found
    }
}

impl Launcher {
    /// Until it has exec'd, a child has its daemon's variables, which may be an outer launch's.
    fn ranks_of(&self, process: &Process) -> Option<Ranks> {
        let environment = process.environment().filter(|_| !self.runs_as(process))?;
        let value = |name: &&str| value_in(&environment, name);
        let number = |names: &[&str]| names.iter().find_map(value)?.parse().ok();
        number(self.rank).zip(number(self.local_rank))
    }
}

/// The node that all of `seen` are on.
fn node_of(seen: &[Ranks], nodes: usize, here: usize) -> NodeRank {
    let dealt = |at_a_time: usize| {
        let node = seen.first()?.0 / at_a_time % nodes;
        let rank_of =
            |local: usize| (local / at_a_time * nodes + node) * at_a_time + local % at_a_time;
        seen.iter().all(|&(rank, local)| local < here && rank_of(local) == rank).then_some(node)
    };
    let mut fitting = (1..=here).rev().filter(|&size| here.is_multiple_of(size)).filter_map(dealt);
    // Part of an uneven node can look like a cyclic deal, and the rest of it like another.
    let is_credible = dealt(here).is_some() || BTreeSet::from_iter(seen).len() == here;
    match fitting.next() {
        None => NodeRank::Unknown,
        Some(node) if is_credible && fitting.all(|other| other == node) => NodeRank::Known(node),
        Some(node) => NodeRank::Likely(node),
    }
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
