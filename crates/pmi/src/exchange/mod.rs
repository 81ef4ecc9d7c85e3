//! The state of a step's PMI service on one node: the stored keys, the barrier, and how far each task
//! has come. From that state it tells when the step can no longer finish.
//!
//! This module does no input or output. Its ranks count from 0 on each node.

mod reply;
mod requests;

use anyhow::anyhow;

use crate::store::{Space, Store};
use crate::wire::Message;
use crate::{Abort, Ranks};

/// The PMI service of one node. The code that owns the sockets passes in each message, and sends
/// out the replies and keys that are left in `outbox` and `keys_to_share`.
pub struct Exchange {
    ranks: Ranks,
    tasks: Vec<TaskState>,
    store: Store,
    /// The ranks that wait in the PMI barrier, each with the reply that it gets when the barrier
    /// opens.
    barrier: Vec<(usize, Message)>,
    /// The ranks that wait for a PMI-2 node attribute to be set, each with its request.
    attribute_waiters: Vec<(usize, Message)>,
    /// The first task to end. After that no PMI barrier can complete, since a barrier needs every
    /// task.
    first_ended: Option<EndedTask>,
    /// The first task to end without having called `MPI_Init`. Other tasks may wait for that task
    /// where steprun cannot see it: in a PMIx barrier, or in shared memory as under MPICH 5.
    first_ended_without_mpi: Option<EndedTask>,
    /// The keys that tasks have stored since the last barrier, encoded as `put` messages.
    unshared_keys: Vec<u8>,
    /// The keys to send to the step's other nodes, once all of this node's tasks are in the barrier.
    /// The other nodes' keys come back through [`Self::handle_report`], which opens the barrier.
    pub keys_to_share: Option<Vec<u8>>,
    /// The PMI replies that are ready to be sent, each with the rank that it is for.
    pub outbox: Vec<(usize, Message)>,
}

/// How far one task has come through `MPI_Init`, PMI's barriers and `MPI_Finalize`.
#[derive(Clone, Copy, Default)]
struct TaskState {
    /// Whether a program of the task has called `MPI_Init`.
    initialized: bool,
    /// Whether the program that last called `MPI_Init` has also called `MPI_Finalize`.
    finalized: bool,
    /// Whether the task waits in the PMI barrier, or for another task to set a PMI-2 node
    /// attribute.
    waiting: bool,
    ended: bool,
}

impl TaskState {
    /// Records a call of `MPI_Init`. A task that is a script can run several MPI programs in turn.
    fn initialize(&mut self) {
        self.initialized = true;
        self.finalized = false;
    }

    /// Whether the task has called `MPI_Init`, and not yet `MPI_Finalize`.
    fn is_inside_mpi(&self) -> bool {
        self.initialized && !self.finalized
    }
}

#[derive(Clone, Copy)]
struct EndedTask {
    rank: usize,
    status: u8,
}

impl Exchange {
    pub fn new(ranks: Ranks) -> Self {
        Self {
            tasks: vec![TaskState::default(); ranks.here()],
            ranks,
            store: Store::default(),
            barrier: Vec::new(),
            attribute_waiters: Vec::new(),
            first_ended: None,
            first_ended_without_mpi: None,
            unshared_keys: Vec::new(),
            keys_to_share: None,
            outbox: Vec::new(),
        }
    }

    /// Handles one PMI request from the task `rank`. Fails if the step must now be ended.
    pub fn handle(&mut self, rank: usize, request: Message) -> Result<(), Abort> {
        // In PMI-1, a command that takes several lines is named by `mcmd`. Only `spawn` does.
        match request.text("cmd").or(request.text("mcmd")) {
            Some("abort") => return Err(requested_abort(rank, &request)),
            Some("spawn") => {
                let reason = "called MPI_Comm_spawn, which steprun does not serve; \
                              use `mpiexec steprun --per-rank`";
                return Err(Abort::failure(rank, reason));
            }
            _ => {}
        }
        match self.answer(rank, request) {
            Ok(Some(reply)) => self.outbox.push((rank, reply)),
            Ok(None) => {}
            Err(sent) => return Err(Abort::garbled(rank, &sent)),
        }
        self.ensure_no_task_waits_in_vain()
    }

    /// Handles one report from a child process of the PMI server. A report has a key from another
    /// node, or says what a task has done through PMIx, or says that the child has failed.
    pub(crate) fn handle_report(&mut self, report: &Message) -> Result<(), Abort> {
        match (report.text("cmd"), self.rank_in(report)) {
            (Some("put"), _) => {
                let key = report.get("key").unwrap_or_default();
                let value = report.get("value").unwrap_or_default();
                if let Err(too_much) = self.store.put(Space::Job, key, value) {
                    return Err(Abort::internal(anyhow!("the tasks have stored {too_much}")));
                }
            }
            (Some("gathered"), _) => self.open_barrier(),
            (Some("connected"), Some(rank)) => {
                if self.tasks[rank].is_inside_mpi() {
                    return Err(Abort::two_programs(rank));
                }
                self.tasks[rank].initialize();
            }
            (Some("finalized"), Some(rank)) => self.tasks[rank].finalized = true,
            (Some("abort"), Some(rank)) => return Err(requested_abort(rank, report)),
            _ => {
                return Err(Abort::internal(anyhow!("{}", report.text("why").unwrap_or_default())));
            }
        }
        self.ensure_no_task_waits_in_vain()
    }

    /// Returns the rank that a report from one of the PMI server's child processes is about, if
    /// that is a rank of this node.
    fn rank_in(&self, report: &Message) -> Option<usize> {
        let rank = report.text("rank")?.parse().ok()?;
        if rank < self.tasks.len() { Some(rank) } else { None }
    }

    fn open_barrier(&mut self) {
        for task in &mut self.tasks {
            task.waiting = false;
        }
        self.outbox.append(&mut self.barrier);
    }

    /// Records that the task `rank` has ended. Fails if the other tasks cannot finish without it.
    pub fn task_ended(&mut self, rank: usize, status: u8) -> Result<(), Abort> {
        self.tasks[rank].ended = true;
        self.first_ended.get_or_insert(EndedTask { rank, status });
        if !self.tasks[rank].initialized {
            self.first_ended_without_mpi.get_or_insert(EndedTask { rank, status });
        }

        // If a task ends without calling `MPI_Finalize`, other tasks may be waiting for it inside
        // their MPI library, where steprun cannot see them wait. The step's status must then show a
        // failure, even if the ended task's status does not.
        let others_go_on = self.tasks.iter().any(|task| !task.ended && !task.finalized);
        if self.tasks[rank].is_inside_mpi() && (others_go_on || self.ranks.has_other_nodes()) {
            let how = "ended without calling MPI_Finalize";
            return Err(Abort::left_the_world(rank, status.max(1), how));
        }
        self.ensure_no_task_waits_in_vain()
    }

    fn ensure_no_task_waits_in_vain(&self) -> Result<(), Abort> {
        let Some(EndedTask { rank, status }) = self.ended_task_that_is_awaited() else {
            return Ok(());
        };
        Err(Abort::left_the_world(rank, status.max(1), "ended while other tasks wait for it"))
    }

    /// Returns a task that has ended, and that other tasks of the MPI program would never stop
    /// waiting for.
    fn ended_task_that_is_awaited(&self) -> Option<EndedTask> {
        let first_ended = self.first_ended?;
        if !self.barrier.is_empty() {
            return Some(first_ended);
        }
        // A task that waits for a PMI-2 node attribute is not stuck yet if some other task, which
        // could set the attribute, is still running and not waiting.
        if !self.attribute_waiters.is_empty()
            && self.tasks.iter().all(|task| task.ended || task.waiting)
        {
            return Some(first_ended);
        }
        let without_mpi = self.first_ended_without_mpi?;
        let any_uses_mpi = self.tasks.iter().any(|task| task.is_inside_mpi() && !task.ended);
        if any_uses_mpi { Some(without_mpi) } else { None }
    }
}

/// Returns the reason and exit status with which to end the step, for a task that has called
/// `MPI_Abort`.
fn requested_abort(rank: usize, request: &Message) -> Abort {
    let code: i64 = request.text("exitcode").and_then(|code| code.parse().ok()).unwrap_or(1);
    // An exit status has 8 bits, and a code such as 256 must not turn into success.
    let status = if code == 0 { 0 } else { (code as u8).max(1) };

    // PMI clients use different field names for the text of an abort message, and some escape the
    // spaces in that text.
    let mut reason = format!("aborted with code {code}");
    if let Some(text) = ["message", "msg", "error_msg"].iter().find_map(|key| request.get(key)) {
        reason = format!("{reason}: {:.500}", String::from_utf8_lossy(text).replace("\\ ", " "));
    }
    Abort::left_the_world(rank, status, &reason)
}
