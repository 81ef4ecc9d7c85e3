//! What a sweep's coordinator and its runners tell each other.
//!
//! A runner has at most one queued item, which waits in its node's ledger. Once the ledger has
//! admitted that item, it still starts only on [`Command::Start`]. So the coordinator can queue one
//! item on several nodes, and run it on whichever has room first.

use serde::{Deserialize, Serialize};
use steprun_plan::node::NodeIndex;

use crate::spec::Item;

/// From the coordinator to a runner.
#[derive(Serialize, Deserialize)]
pub enum Command {
    /// Sent only to a runner that has no queued item.
    Queue(Item),
    /// Lets the queued item start, after [`Event::Admitted`].
    Start,
    /// Ends the queued item without starting it. The runner still reports [`Event::Ended`].
    Withdraw,
    /// Passes a signal on to the items.
    Signal(i32),
}

/// From a runner to the coordinator.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The runner is up, and takes commands.
    Ready,
    /// The queued item is sound, and waits for other steps to end.
    Waiting,
    /// The queued item holds what it needs, and waits for [`Command::Start`].
    Admitted {
        /// The id of the item's step. `None` for an item of several nodes, which `srun` starts.
        step: Option<String>,
        /// How many items the node has room for. `None` if the items' holds decide that.
        room: Option<usize>,
    },
    Ended(ItemEnd),
    /// The runner has passed this signal on, which asks its items to end.
    Interrupted(i32),
    /// The runner has gone, and `srun` ended with this status.
    Lost(u8),
    /// The coordinator cannot write the output that the runners send it, for this reason.
    OutputFailed(String),
}

/// How the launcher of an item ended, whether or not it had started the item's tasks.
#[derive(Default, Serialize, Deserialize)]
pub struct ItemEnd {
    pub index: u32,
    pub status: u8,
    /// A signal asked the item's step to end, as `stepctl cancel` does.
    pub was_cancelled: bool,
    /// Processes that the tasks left running were still there after `--grace`, and were ended.
    pub killed_leftovers: bool,
    pub gpus: Vec<NodeIndex>,
}
