//! Parses the lists in Slurm's variables: counts for each node, and trackable resources (TRES).

use steprun_plan::request::{GpuEntry, strip_gpu_name};

use crate::job::variables::{number, positive};

/// A count for each of a job's nodes, which Slurm writes as in `2(x3),1`. Each pair is a count and
/// the number of consecutive nodes that have that count.
pub struct PerNode(Vec<(usize, usize)>);

impl PerNode {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut runs = Vec::new();
        for run in text.split(',') {
            runs.push(match run.strip_suffix(')').and_then(|run| run.split_once("(x")) {
                Some((count, nodes)) => (number(count)?, positive(nodes)?),
                None => (number(run)?, 1),
            });
        }
        Ok(Self(runs))
    }

    /// Returns one node's entry in a Slurm list of counts such as `2(x3),1`. `node` is the node's
    /// index in the job.
    pub fn on(&self, node: usize) -> Option<usize> {
        let mut nodes_so_far = 0;
        for &(count, nodes) in &self.0 {
            nodes_so_far += nodes;
            if node < nodes_so_far {
                return Some(count);
            }
        }
        None
    }

    /// Returns each node's entry in turn from a Slurm list of counts, so that `2(x3),1` gives 2, 2,
    /// 2 and 1.
    pub fn each(&self) -> impl Iterator<Item = usize> {
        self.0.iter().flat_map(|&(count, nodes)| std::iter::repeat_n(count, nodes))
    }

    pub fn total(&self) -> usize {
        self.0.iter().fold(0, |total, (count, nodes)| total.saturating_add(count * nodes))
    }
}

/// Returns the CPU count in a TRES list: the `2` of `cpu=2,gres/gpu=1`, or of the older `cpu:2`.
pub fn cpus_in_tres(list: &str) -> Option<String> {
    let count =
        list.split(',').find_map(|entry| entry.strip_prefix("cpu")?.strip_prefix(['=', ':']));
    count.map(str::to_owned)
}

/// Returns the GPUs in a TRES list, spelled as `--gpus-per-task` takes them. Both `gres/gpu:a100=1`
/// and the older `gres:gpu:a100:1` give `a100:1`.
pub fn gpus_in_tres(list: &str) -> Option<String> {
    let gpus: Vec<_> = GpuEntry::all_in(list).iter().map(GpuEntry::to_string).collect();
    if gpus.is_empty() { None } else { Some(gpus.join(",")) }
}

/// Returns the GPU binding in a value of `--tres-bind`: the `closest` of
/// `gres/gpu:closest+gres/nic:none`.
pub fn gpu_binding_in_tres(list: &str) -> Option<String> {
    let rest = list.split('+').find_map(strip_gpu_name)?;
    Some(rest.strip_prefix([':', '='])?.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_count_for_each_node() {
        let counts = PerNode::parse("2(x3),1").unwrap();
        assert_eq!([0, 2, 3, 4].map(|node| counts.on(node)), [Some(2), Some(2), Some(1), None]);
        assert_eq!(counts.total(), 7);
        assert!(["2(x3", "2(x0)", "2,,1", "-1"].iter().all(|bad| PerNode::parse(bad).is_err()));
    }

    #[test]
    fn reads_both_spellings_of_tres() {
        for list in ["cpu=2,gres/gpu:a100=1,license/x=1", "gres:gpu:a100:1,cpu:2"] {
            assert_eq!(cpus_in_tres(list).as_deref(), Some("2"));
            assert_eq!(gpus_in_tres(list).as_deref(), Some("a100:1"));
        }
        assert_eq!(gpus_in_tres("gres/gpumem=4"), None);
    }
}
