//! PMI-1 and PMI-2, by which the tasks of an MPICH program find each other on one node.

mod client;
mod exchange;
mod server;
mod store;
mod wire;

use std::fmt;

pub use self::client::Client;
pub use self::exchange::Exchange;
pub use self::server::Server;
pub use self::wire::Message;

/// Why the step must end now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Abort {
    pub rank: usize,
    /// The step's exit status.
    pub status: u8,
    /// What the task did, to follow "task N".
    pub reason: String,
}

impl Abort {
    fn failure(rank: usize, reason: &str) -> Self {
        Self { rank, status: 1, reason: reason.into() }
    }

    fn garbled(rank: usize, sent: &str) -> Self {
        Self::failure(rank, &format!("broke the PMI protocol: it sent {sent}"))
    }
}

impl fmt::Display for Abort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "task {} {}", self.rank, self.reason)
    }
}
