//! The ranks of a step, and this node's among them.

#[derive(Clone)]
pub struct Ranks {
    /// The same on each of its nodes, and no other step's: MPI libraries name shared memory after it.
    pub name: String,
    /// How many each node has. They are numbered node by node.
    pub by_node: Vec<usize>,
    pub node: usize,
}

impl Ranks {
    pub fn here(&self) -> usize {
        self.by_node[self.node]
    }

    pub fn first(&self) -> usize {
        self.by_node[..self.node].iter().sum()
    }

    pub fn total(&self) -> usize {
        self.by_node.iter().sum()
    }

    pub fn has_other_nodes(&self) -> bool {
        self.by_node.len() > 1
    }

    /// As `PMI_process_mapping` has it: for each run of like nodes, the first, how many, and their ranks.
    pub(super) fn mapping(&self) -> String {
        let (mut text, mut first) = (String::from("(vector"), 0);
        for run in self.by_node.chunk_by(|one, other| one == other) {
            text += &format!(",({first},{},{})", run.len(), run[0]);
            first += run.len();
        }
        text + ")"
    }
}
