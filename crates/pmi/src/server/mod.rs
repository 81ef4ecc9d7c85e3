//! The sockets on which steprun serves the MPI libraries of one node's tasks.
//!
//! The server runs inside the event loop of the step's supervising process, so it never blocks. All
//! its sockets are behind one epoll descriptor, which that loop polls.

mod children;

use std::collections::HashMap;
use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{MsgFlags, recv, send};
use nix::unistd::Pid;
use steprun_plan::node::visibility::Variable;
use steprun_sys::{fork, process};

use crate::exchange::Exchange;
use crate::port::Port;
use crate::wire::{Message, Version};
use crate::{Abort, Client, Ranks, pmix};

const READ_BYTES: usize = 4096;
/// The most sockets that one call of `Server::serve` reads, so that busy tasks cannot keep the
/// step's supervising process from its other work.
const SOCKETS_PER_TURN: usize = 64;
/// The number of reads that empties the socket of a task that has ended. There is a limit because a
/// process that the task has left behind could go on writing for ever.
const READS_TO_DRAIN: usize = 64;

/// The variable that tells MPICH which version of PMI to use.
const MPICH_PMI_VERSION: &str = "MPIR_CVAR_PMI_VERSION";

/// The number that epoll reports for a socket. The PMI port is 0 and the PMIx port is 1.
type ConnectionId = u64;
const PMI_PORT: ConnectionId = 0;
const PMIX_PORT: ConnectionId = 1;

/// Serves PMI-1, PMI-2 and PMIx to the tasks of one step on this node. A `rank` that is passed to a
/// method counts from 0 on this node. The rank in an [`Abort`] counts over the whole step.
pub struct Server {
    epoll: Epoll,
    ranks: Ranks,
    /// The port for PMI-1 and PMI-2. There is none if each task inherits a connected socket instead.
    pmi_port: Option<Port>,
    /// The port for PMIx, until the first task sends a PMIx greeting and a child process takes the
    /// port over.
    pmix_port: Option<Port>,
    /// The directory for the PMIx server's files. It is made only if that server is started.
    pmix_directory: PathBuf,
    connections: HashMap<ConnectionId, Connection>,
    last_id: ConnectionId,
    /// Each task's PMI connection, indexed by the task's rank on this node.
    task_connections: Vec<Option<ConnectionId>>,
    /// The connection to the child that serves PMIx, if that child has been started.
    pmix_server: Option<ConnectionId>,
    /// The state of the PMI service. It is `None` after an abort, when no request is answered.
    exchange: Option<Exchange>,
    /// The connection to the `srun` or `mpiexec` that started steprun, through which the step's
    /// other nodes are reached.
    pub launcher: Option<Client>,
    /// The number of PMI barriers in which this node has shared its keys with the other nodes.
    barriers: usize,
    /// The PMI server's child processes that have not been reaped. Whoever reaps one must remove
    /// its id from this list.
    pub children: Vec<Pid>,
}

struct Connection {
    socket: OwnedFd,
    peer: Peer,
    /// The bytes that have been read and do not yet make up a whole message.
    input: Vec<u8>,
}

/// Who is at the other end of a connection to the PMI server.
#[derive(Clone, Copy, PartialEq)]
enum Peer {
    /// A process that has connected to the PMI port, and has not yet said its rank.
    PmiCaller,
    /// A process that has connected to the PMIx port, and has not yet sent anything.
    PmixCaller,
    /// The other end of the connection is the task that has this rank on this node.
    Task(usize),
    /// The other end of the connection is one of the PMI server's own child processes.
    Child,
}

impl Server {
    /// Opens the server's ports. With `passes_sockets` there is no PMI port, and each task must
    /// inherit a socket from [`Self::connect`].
    pub fn new(ranks: Ranks, passes_sockets: bool) -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).context("cannot serve PMI")?;
        Ok(Self {
            pmi_port: if passes_sockets { None } else { open_port(&epoll, PMI_PORT) },
            pmix_port: open_port(&epoll, PMIX_PORT),
            pmix_directory: pmix::new_directory_name(),
            epoll,
            connections: HashMap::new(),
            last_id: PMIX_PORT,
            task_connections: vec![None; ranks.here()],
            pmix_server: None,
            exchange: Some(Exchange::new(ranks.clone())),
            ranks,
            launcher: None,
            barriers: 0,
            children: Vec::new(),
        })
    }

    /// Makes a PMI socket for a task, and returns the task's end. That descriptor closes on exec,
    /// so the task's process must clear `FD_CLOEXEC`.
    pub fn connect(&mut self, rank: usize) -> Result<OwnedFd> {
        let failure = format!("cannot make a PMI socket for task {rank}");
        let (servers_end, tasks_end) = UnixStream::pair().context(failure.clone())?;
        let id = self.add(servers_end.into(), Peer::Task(rank)).context(failure)?;
        self.task_connections[rank] = Some(id);
        Ok(tasks_end.into())
    }

    /// Returns the environment variables through which a task's MPI library finds this server. If
    /// the task has a `socket`, it must inherit that descriptor under the same number.
    pub fn variables(&self, rank: usize, socket: Option<&OwnedFd>) -> Vec<Variable> {
        let rank = self.ranks.first() + rank;
        let mut variables = Vec::new();
        if let Some(socket) = socket {
            variables.push(("PMI_FD", Some(socket.as_raw_fd().to_string())));
            variables.push(("PMI_RANK", Some(rank.to_string())));
            variables.push(("PMI_SIZE", Some(self.ranks.total().to_string())));
        } else if let Some(port) = &self.pmi_port {
            variables.push(("PMI_PORT", Some(format!("127.0.0.1:{}", port.number))));
            variables.push(("PMI_ID", Some(rank.to_string())));
        }
        if let Some(port) = &self.pmix_port {
            // MPICH 5 fails if it finds both PMI's and PMIx's variables, unless it is told which to use.
            if std::env::var_os(MPICH_PMI_VERSION).is_none() {
                variables.push((MPICH_PMI_VERSION, Some("1".into())));
            }
            let directory = &self.pmix_directory;
            variables.extend(pmix::variables(&self.ranks.name, rank, port.number, directory));
        }
        variables
    }

    /// Answers some of the tasks' waiting PMI requests, without blocking. The server's descriptor
    /// stays readable while there are more. Fails, once at most, if the step must be ended.
    pub fn serve(&mut self) -> Result<(), Abort> {
        self.serve_ready_sockets().or_else(|abort| self.stop_serving(abort))
    }

    fn serve_ready_sockets(&mut self) -> Result<(), Abort> {
        let mut events = [EpollEvent::empty(); SOCKETS_PER_TURN];
        let ready = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        for event in &events[..ready] {
            let id = event.data();
            if id == PMI_PORT || id == PMIX_PORT {
                self.accept(id).map_err(Abort::internal)?;
            } else {
                self.read(id)?;
            }
        }
        Ok(())
    }

    /// Records that a task has ended. Fails if the other tasks cannot finish without that task.
    ///
    /// The closing of a task's socket does not count as its end, because that happens before the
    /// task's exit status is known.
    pub fn task_ended(&mut self, rank: usize, status: u8) -> Result<(), Abort> {
        self.record_end(rank, status).or_else(|abort| self.stop_serving(abort))
    }

    fn record_end(&mut self, rank: usize, status: u8) -> Result<(), Abort> {
        // The task's last PMI message, such as `finalize` or `abort`, may not have been read yet.
        for id in [self.task_connections[rank], self.pmix_server].into_iter().flatten() {
            self.drain(id)?;
        }
        if let Some(id) = self.task_connections[rank] {
            self.disconnect(id);
        }
        match &mut self.exchange {
            Some(exchange) => exchange.task_ended(rank, status),
            None => Ok(()),
        }
    }

    /// Stops answering the tasks. Returns `abort` as an error, unless the step has been aborted
    /// already.
    fn stop_serving(&mut self, abort: Abort) -> Result<(), Abort> {
        // New connections are left waiting, and not refused. A task of Open MPI whose connection is
        // refused goes on alone, as rank 0 of a world of its own.
        for port in self.pmi_port.iter().chain(&self.pmix_port) {
            let _ = self.epoll.delete(&port.listener);
        }
        for connection in self.connections.values() {
            if connection.peer == Peer::PmixCaller {
                let _ = self.epoll.delete(&connection.socket);
            }
        }
        if self.exchange.take().is_none() {
            return Ok(());
        }
        let rank = abort.rank.map(|rank| self.ranks.first() + rank);
        Err(Abort { rank, ..abort })
    }

    fn add(&mut self, socket: OwnedFd, peer: Peer) -> nix::Result<ConnectionId> {
        self.last_id += 1;
        self.epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, self.last_id))?;
        self.connections.insert(self.last_id, Connection { socket, peer, input: Vec::new() });
        Ok(self.last_id)
    }

    /// Accepts the connections that are waiting at the PMI port or at the PMIx port.
    fn accept(&mut self, port_id: ConnectionId) -> Result<()> {
        // Each task's connection takes a file descriptor, and a step may have more tasks than the
        // soft limit on open files allows.
        let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;

        let (port, peer) = match port_id {
            PMI_PORT => (&self.pmi_port, Peer::PmiCaller),
            _ => (&self.pmix_port, Peer::PmixCaller),
        };
        let Some(port) = port else { return Ok(()) };
        for caller in port.accept_own_users().context("cannot answer the tasks' MPI library")? {
            self.add(caller.into(), peer)?;
        }
        Ok(())
    }

    /// Handles all the messages that are waiting on a connection, in at most `READS_TO_DRAIN`
    /// reads.
    fn drain(&mut self, id: ConnectionId) -> Result<(), Abort> {
        for _ in 0..READS_TO_DRAIN {
            if !self.read(id)? {
                break;
            }
        }
        Ok(())
    }

    /// Reads from a connection once, and handles each message that is then complete. Returns whether
    /// there was anything to read.
    fn read(&mut self, id: ConnectionId) -> Result<bool, Abort> {
        let Some(connection) = self.connections.get_mut(&id) else { return Ok(false) };

        // Any program of the user's may connect to the PMIx port by mistake, so only a task's
        // greeting starts the PMIx server.
        if connection.peer == Peer::PmixCaller {
            if pmix::is_greeting(&connection.socket, &self.ranks.name) {
                self.start_pmix_server().map_err(Abort::internal)?;
            } else {
                self.disconnect(id);
            }
            return Ok(false);
        }

        let mut bytes = [0; READ_BYTES];
        let count = match recv(connection.socket.as_raw_fd(), &mut bytes, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(false),
            Ok(0) | Err(_) => {
                let is_child = connection.peer == Peer::Child;
                self.disconnect(id);
                if is_child {
                    return Err(Abort::internal(anyhow!("a process that serves MPI has died")));
                }
                return Ok(false);
            }
            Ok(count) => count,
        };
        // Once the step has been aborted, what the tasks send to the PMI server is read and thrown
        // away.
        if self.exchange.is_some() {
            connection.input.extend(&bytes[..count]);
        }

        // Handling a PMI message can close the connection that carried it, so the connection is
        // looked up again for each message.
        while let Some(connection) = self.connections.get_mut(&id) {
            let peer = connection.peer;
            match (Message::take(&mut connection.input), peer) {
                (Ok(None), _) => break,
                (Ok(Some(message)), _) => self.handle(id, peer, message)?,
                (Err(sent), Peer::Task(rank)) => return Err(Abort::garbled(rank, &sent)),
                (Err(_), _) => self.disconnect(id),
            }
        }
        Ok(true)
    }

    /// Handles one PMI message from `peer`, and sends any replies that can now be sent.
    fn handle(&mut self, id: ConnectionId, peer: Peer, message: Message) -> Result<(), Abort> {
        let Some(exchange) = &mut self.exchange else { return Ok(()) };
        let child_is_done = peer == Peer::Child && message.text("cmd") == Some("gathered");
        match peer {
            Peer::PmiCaller | Peer::PmixCaller => return self.identify_caller(id, message),
            Peer::Task(rank) => exchange.handle(rank, message)?,
            Peer::Child => exchange.handle_report(&message)?,
        }

        let keys_to_share = exchange.keys_to_share.take();
        for (rank, reply) in std::mem::take(&mut exchange.outbox) {
            if let Some(receiver) = self.task_connections[rank]
                && self.send(receiver, &reply).is_err()
            {
                return Err(Abort::garbled(rank, "requests without reading the replies"));
            }
        }
        // A child process of the PMI server exits once it has done its work. Its connection is
        // dropped first, so that the exit is not mistaken for a crash.
        if child_is_done {
            self.disconnect(id);
        }
        if let Some(keys) = keys_to_share {
            self.start_sharing(&keys).map_err(Abort::internal)?;
        }
        Ok(())
    }

    /// Handles a message from a process that has connected to the PMI port, to learn which task it is.
    fn identify_caller(&mut self, id: ConnectionId, message: Message) -> Result<(), Abort> {
        // A PMI-1 client says its rank in its first message. A PMI-2 client first asks, in PMI-1's
        // form, to switch versions, and says its rank in the next message.
        if message.text("cmd") == Some("init") {
            let reply = Message::new(Version::One, "response_to_init")
                .with("rc", "0")
                .with("pmi_version", "2")
                .with("pmi_subversion", "0");
            let _ = self.send(id, &reply);
            return Ok(());
        }
        let Some(rank) = self.rank_claimed_by(&message) else {
            self.disconnect(id);
            return Ok(());
        };
        self.ensure_other_nodes_in_reach().map_err(Abort::internal)?;

        // A task may run MPI programs one after another. The last messages on the earlier program's
        // PMI connection may not have been read yet.
        if let Some(earlier) = self.task_connections[rank] {
            self.drain(earlier)?;
        }
        if self.task_connections[rank].is_some() {
            return Err(Abort::two_programs(rank));
        }
        self.task_connections[rank] = Some(id);
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.peer = Peer::Task(rank);
        }

        // In PMI-2, the message in which a client says its rank is also a request that needs an
        // answer.
        if message.version == Version::Two {
            return self.handle(id, Peer::Task(rank), message);
        }
        let replies = [
            Message::new(Version::One, "initack"),
            Message::new(Version::One, "set").with("size", self.ranks.total().to_string()),
            Message::new(Version::One, "set").with("rank", (self.ranks.first() + rank).to_string()),
            Message::new(Version::One, "set").with("debug", "0"),
        ];
        for reply in &replies {
            let _ = self.send(id, reply);
        }
        Ok(())
    }

    /// Returns the rank, counted on this node, that a newly connected PMI client says it has.
    /// Returns `None` if the message names no rank of this node.
    fn rank_claimed_by(&self, message: &Message) -> Option<usize> {
        let in_step: usize = message.text("pmiid").or(message.text("pmirank"))?.parse().ok()?;
        let on_node = in_step.checked_sub(self.ranks.first())?;
        if on_node < self.ranks.here() { Some(on_node) } else { None }
    }

    /// Sends `reply` without blocking. A client waits for each reply before its next request, so a
    /// full socket means a broken client. A client that has gone is no error.
    fn send(&self, id: ConnectionId, reply: &Message) -> Result<(), SocketFull> {
        let Some(connection) = self.connections.get(&id) else { return Ok(()) };
        let bytes = reply.encode();
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        match send(connection.socket.as_raw_fd(), &bytes, flags) {
            Ok(sent) if sent < bytes.len() => Err(SocketFull),
            Err(Errno::EAGAIN) => Err(SocketFull),
            Ok(_) | Err(_) => Ok(()),
        }
    }

    fn disconnect(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.remove(&id) else { return };
        // Closing a socket does not take it out of epoll while a forked child still has it open.
        let _ = self.epoll.delete(&connection.socket);
        if let Peer::Task(rank) = connection.peer {
            self.task_connections[rank] = None;
        }
    }
}

/// The error when a reply does not fit in a client's socket.
struct SocketFull;

/// Opens a port and adds it to `epoll`. Returns `None` on failure, as on a host whose loopback
/// interface is down. No MPI library works there, but other programs must still run.
fn open_port(epoll: &Epoll, id: ConnectionId) -> Option<Port> {
    let port = Port::open().ok()?;
    epoll.add(&port.listener, EpollEvent::new(EpollFlags::EPOLLIN, id)).ok()?;
    Some(port)
}

impl Drop for Server {
    fn drop(&mut self) {
        for &child in &self.children {
            fork::signal(child, libc::SIGKILL);
            let _ = process::reap(child);
        }
        if self.pmix_server.is_some() {
            let _ = fs::remove_dir_all(&self.pmix_directory);
        }
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
