//! The services through which the tasks of an MPI program find each other: PMI-1 and PMI-2, which
//! MPICH uses, and PMIx, which Open MPI uses.
//!
//! In each of these protocols, a task stores its network address under a key, waits in a barrier
//! with all the other tasks, and then reads their keys.
//!
//! - A [`Server`] serves the tasks that steprun starts on one node. It runs in the *keeper*, the
//!   process that is the tasks' parent.
//! - A [`Client`] talks PMI-1 to the *outer launcher*, such as `srun` or `mpiexec`, if one has
//!   started steprun. That is how steprun reaches the step's other nodes.
//! - A [`Relay`] passes the outer launcher's PMI on to a program that steprun runs in its own place.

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

/// The exit status of a step that has failed through steprun's own fault, and not through a task's.
const LAUNCHER_FAILED: u8 = 125;

/// Advice for users of programs such as Lightning, which call `MPI_Init` without being asked to.
/// Those users may not know that their tasks have formed an MPI world.
const KEEP_APART: &str = "the tasks that call MPI_Init are one MPI world; if they are separate programs, give --mpi=none";

/// The reason why a step's MPI program cannot finish, so that the step must be ended now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Abort {
    /// The rank of the task that is at fault, or `None` if no single task is.
    pub rank: Option<usize>,
    /// The exit status that the step is to have.
    pub status: u8,
    /// Why the step must be ended. If there is a `rank`, this text is written to follow the words
    /// "task N".
    pub reason: String,
}

impl Abort {
    /// Returns the reason to end the step, for a task that has done something that steprun cannot
    /// serve.
    fn failure(rank: usize, reason: &str) -> Self {
        Self { rank: Some(rank), status: 1, reason: reason.into() }
    }

    /// Returns the reason to end the step, for a task that has ended or called `MPI_Abort`, while
    /// the rest of its MPI world cannot go on without it.
    fn left_the_world(rank: usize, status: u8, how: &str) -> Self {
        Self { rank: Some(rank), status, reason: format!("{how} ({KEEP_APART})") }
    }

    fn two_programs(rank: usize) -> Self {
        Self::failure(rank, "started two MPI programs at once; to run each alone, give --mpi=none")
    }

    /// Returns the reason to end the step, for a failure of steprun's own, in which no task is at
    /// fault.
    fn internal(error: anyhow::Error) -> Self {
        Self { rank: None, status: LAUNCHER_FAILED, reason: format!("{error:#}") }
    }

    /// Returns the reason to end the step, for a task that has broken the PMI protocol. `sent`
    /// describes what it sent.
    fn garbled(rank: usize, sent: &str) -> Self {
        Self::failure(rank, &format!("broke the PMI protocol: it sent {sent}"))
    }
}

impl fmt::Display for Abort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rank {
            Some(rank) => write!(f, "task {rank} {}", self.reason),
            None => f.write_str(&self.reason),
        }
    }
}
