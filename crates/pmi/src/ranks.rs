//! How a step's MPI ranks are spread over its nodes.

/// The ranks of a step, and which of them are on this node. Ranks are numbered node by node.
#[derive(Clone)]
pub struct Ranks {
    /// A name for the step that is the same on all its nodes, and that no other step has. MPI
    /// libraries name their shared memory after it.
    pub name: String,
    /// The number of ranks on each node.
    pub by_node: Vec<usize>,
    /// The index of this node in `by_node`.
    pub node: usize,
}

impl Ranks {
    /// Returns the number of ranks on this node.
    pub fn here(&self) -> usize {
        self.by_node[self.node]
    }

    /// Returns the lowest rank that is on this node.
    pub fn first(&self) -> usize {
        self.by_node[..self.node].iter().sum()
    }

    /// Returns the number of ranks in the whole step.
    pub fn total(&self) -> usize {
        self.by_node.iter().sum()
    }

    pub fn has_other_nodes(&self) -> bool {
        self.by_node.len() > 1
    }

    /// Returns the value of the key `PMI_process_mapping`, such as `(vector,(0,2,4),(2,1,3))`. Each
    /// triple is a run of nodes with equal counts: its first node, its length, and the count of ranks.
    pub(crate) fn mapping(&self) -> String {
        let mut text = String::from("(vector");
        let mut first_node = 0;
        for run in self.by_node.chunk_by(|one, other| one == other) {
            text += &format!(",({first_node},{},{})", run.len(), run[0]);
            first_node += run.len();
        }
        text + ")"
    }
}
