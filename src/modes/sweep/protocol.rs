//! The messages between a sweep's coordinator and its runners.
//!
//! A runner has at most one queued item, which waits in its node's ledger. Once the ledger has
//! admitted that item, it still starts only on [`Command::Start`]. So the coordinator can queue one
//! item on several nodes, and run it on whichever node has room first.

use serde::{Deserialize, Serialize};
use steprun_plan::node::NodeIndex;

use crate::spec::Item;

/// A message from a sweep's coordinator to the runner on one node.
#[derive(Serialize, Deserialize)]
pub enum Command {
    /// Has the runner ask its ledger to admit this item. The runner must have no queued item.
    Queue(Item),
    /// Lets the queued item start. It answers [`Event::Admitted`].
    Start,
    /// Drops the queued item without starting it. The runner still reports [`Event::Ended`].
    Withdraw,
    /// Has the runner pass this signal on to its running items.
    Signal(i32),
}

/// A message from the runner on one node to the sweep's coordinator.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The runner has started, and takes commands.
    Ready,
    /// The queued item's request is valid, and the item waits for other steps to end.
    Waiting,
    /// The queued item holds what it needs, and waits for [`Command::Start`].
    Admitted {
        /// The id of the item's step. `None` for an item of several nodes, which `srun` starts.
        step: Option<String>,
        /// How many items the node has room for. `None` if the items' holds decide that.
        room: Option<usize>,
    },
    /// An item has ended, or the queued item has been refused or withdrawn.
    Ended(ItemEnd),
    /// The runner has passed on this signal, which asks all its items to end.
    Interrupted(i32),
    /// `stepctl update --limit` has asked for this limit, in the process that runs a local sweep.
    LimitRequested(u32),
    /// The runner has gone, and its `srun` has ended with this status.
    Lost(u8),
    /// The coordinator cannot write the output that the runners send it, for this reason.
    OutputFailed(String),
}

impl Event {
    /// The end of the queued item with this index, which the coordinator or a signal has withdrawn.
    pub fn withdrawn(index: u32) -> Self {
        let status = crate::exit::for_signal(libc::SIGTERM);
        Self::Ended(ItemEnd { index, status, ..ItemEnd::default() })
    }
}

/// How one try of an item ended, whether or not its tasks had started.
#[derive(Default, Serialize, Deserialize)]
pub struct ItemEnd {
    pub index: u32,
    pub status: u8,
    /// Whether a signal asked the item's step to end, as `stepctl cancel` does.
    pub was_cancelled: bool,
    /// Whether the tasks left processes running, which were killed after `--grace`.
    pub killed_leftovers: bool,
    /// The GPUs that the item had.
    pub gpus: Vec<NodeIndex>,
}
