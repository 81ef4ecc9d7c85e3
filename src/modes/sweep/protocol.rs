//! The messages between a sweep's coordinator, which hands out the items, and the runner that
//! launches them on each node.
//!
//! A runner has at most one queued item, which waits for resources on its node. Once that item has
//! its resources, it still starts only on [`Command::Start`]. So the coordinator can queue one item
//! on several nodes, and run it on whichever node has room first.

use serde::{Deserialize, Serialize};
use steprun_plan::node::NodeIndex;

use crate::spec::Item;

/// A message from the process that hands out a sweep's items to a node that launches them.
#[derive(Serialize, Deserialize)]
pub enum Command {
    /// Has the node queue this item of the sweep for resources. The node must have no queued item.
    Queue(Item),
    /// Lets the sweep's item that is queued on the node start. It answers [`Event::Admitted`].
    Start,
    /// Drops the sweep's queued item without starting it. The node still reports [`Event::Ended`].
    Withdraw,
    /// Has the node pass this signal on to the sweep's items that run there.
    Signal(i32),
}

/// A message from a node that launches a sweep's items to the process that hands them out.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The process that launches the sweep's items on the node has started, and takes commands.
    Ready,
    /// The sweep's queued item has a valid request for resources, and waits for other steps to end.
    Waiting,
    /// The sweep's queued item has got its resources, and waits for [`Command::Start`].
    Admitted {
        /// The id of the step that runs the sweep's item. `None` for an item of several nodes,
        /// which `srun` starts.
        step: Option<String>,
        /// How many of the sweep's items may run on the node at once. `None` if the items reserve
        /// resources, so that what is free decides.
        room: Option<usize>,
    },
    /// A running item of the sweep has ended, or the queued item has been refused or withdrawn.
    Ended(ItemEnd),
    /// The node has passed this signal on to the sweep's items there, and it asks them all to end.
    Interrupted(i32),
    /// `stepctl update --limit` has asked that at most this many of the sweep's items run at once.
    /// Only a sweep that launches its items in its own process reports this.
    LimitRequested(u32),
    /// The process that launched the sweep's items on the node has gone, and its `srun` has ended
    /// with this status.
    Lost(u8),
    /// The sweep cannot write the items' output that its nodes send it, for this reason.
    OutputFailed(String),
}

impl Event {
    /// The end of the sweep's item with this index, which the sweep or a signal has called off
    /// while it was still queued.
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
    /// The GPUs that the sweep's item had.
    pub gpus: Vec<NodeIndex>,
}
