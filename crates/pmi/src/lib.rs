//! How the tasks of an MPI program find each other: PMI-1 and PMI-2 for MPICH, PMIx for Open MPI.

mod client;
mod exchange;
mod pmix;
mod port;
mod ranks;
mod relay;
mod server;
mod store;
mod wire;

use std::fmt;

pub use self::client::Client;
pub use self::exchange::Exchange;
pub use self::ranks::Ranks;
pub use self::relay::Relay;
pub use self::server::Server;
pub use self::wire::Message;

/// The exit status of a step that the launcher itself, and not a task, has failed.
const LAUNCHER_FAILED: u8 = 125;

/// Why the step must end now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Abort {
    /// `None` if no one task is the cause.
    pub rank: Option<usize>,
    /// The step's exit status.
    pub status: u8,
    /// What the task did, to follow "task N".
    pub reason: String,
}

/// Programs such as Lightning call `MPI_Init` unasked, so their users may not know of any MPI world.
const KEEP_APART: &str = "the tasks that call MPI_Init are one MPI world; if they are separate programs, give --mpi=none";

impl Abort {
    fn failure(rank: usize, reason: &str) -> Self {
        Self { rank: Some(rank), status: 1, reason: reason.into() }
    }

    /// The task has ended or aborted, and the rest of its MPI world cannot go on without it.
    fn left_the_world(rank: usize, status: u8, how: &str) -> Self {
        Self { rank: Some(rank), status, reason: format!("{how} ({KEEP_APART})") }
    }

    fn two_programs(rank: usize) -> Self {
        Self::failure(rank, "started two MPI programs at once; to run each alone, give --mpi=none")
    }

    fn of_ours(error: anyhow::Error) -> Self {
        Self { rank: None, status: LAUNCHER_FAILED, reason: format!("{error:#}") }
    }

    fn garbled(rank: usize, sent: &str) -> Self {
        Self::failure(rank, &format!("broke the PMI protocol: it sent {sent}"))
    }
}

impl fmt::Display for Abort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rank.map_or(Ok(()), |rank| write!(f, "task {rank} "))?;
        f.write_str(&self.reason)
    }
}
