//! The tasks' connections, behind one descriptor that the supervisor polls.
//!
//! What could block is done by a child, which reports on a connection like a task's: serving PMIx,
//! and swapping keys with the step's other nodes.

use std::collections::HashMap;
use std::fs::{self, DirBuilder};
use std::io::Write;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::sys::socket::{MsgFlags, recv, send};
use nix::unistd::Pid;
use steprun_plan::node::visibility::Variable;
use steprun_sys::{fork, process};

use super::exchange::Exchange;
use super::port::Port;
use super::wire::{Message, Version};
use super::{Abort, Client, Ranks, pmix};

const READ_BYTES: usize = 4096;
const TASKS_PER_TURN: usize = 64;
/// Enough for all that an ended task can have left in its socket. A child of it may write on.
const LAST_READS: usize = 64;

const MPICH_PMI_VERSION: &str = "MPIR_CVAR_PMI_VERSION";

/// What `epoll` knows the ports by. Connections have the numbers after these.
const PMI_PORT: u64 = 0;
const PMIX_PORT: u64 = 1;

pub struct Server {
    epoll: Epoll,
    ranks: Ranks,
    /// `None` if each task is given a socket instead.
    pmi_port: Option<Port>,
    /// Until a task greets us on it.
    pmix_port: Option<Port>,
    /// Made when that happens.
    pmix_directory: PathBuf,
    connections: HashMap<u64, Connection>,
    last_number: u64,
    /// By rank, its connection's number.
    of_rank: Vec<Option<u64>>,
    of_pmix: Option<u64>,
    /// `None` after an abort.
    exchange: Option<Exchange>,
    /// The way to the step's other nodes, and how often it has been used.
    pub launcher: Option<Client>,
    rounds: usize,
    /// Those that have not been reaped.
    pub children: Vec<Pid>,
}

struct Connection {
    socket: OwnedFd,
    peer: Peer,
    /// The start of a message.
    input: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Peer {
    /// It has called the PMI port, and not yet said its rank.
    Caller,
    /// It has called the PMIx port, and not yet sent anything.
    PmixCaller,
    Task(usize),
    Child,
}

impl Server {
    /// With `passes_sockets`, each task must be given the one from [`Self::connect`].
    pub fn new(ranks: Ranks, passes_sockets: bool) -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).context("cannot serve PMI")?;
        // Without a loopback address no MPI library works, and other programs should.
        let open = |number| {
            let port = Port::open().ok()?;
            epoll.add(&port.listener, EpollEvent::new(EpollFlags::EPOLLIN, number)).ok()?;
            Some(port)
        };
        Ok(Self {
            pmi_port: if passes_sockets { None } else { open(PMI_PORT) },
            pmix_port: open(PMIX_PORT),
            pmix_directory: pmix::new_directory_name(),
            epoll,
            connections: HashMap::new(),
            last_number: PMIX_PORT,
            of_rank: vec![None; ranks.here()],
            of_pmix: None,
            exchange: Some(Exchange::new(ranks.clone())),
            ranks,
            launcher: None,
            rounds: 0,
            children: Vec::new(),
        })
    }

    /// The task's end of its socket, which closes on exec until the launcher says otherwise.
    pub fn connect(&mut self, rank: usize) -> Result<OwnedFd> {
        let failed = || format!("cannot make a PMI socket for task {rank}");
        let (socket, theirs) = UnixStream::pair().with_context(failed)?;
        self.of_rank[rank] = Some(self.add(socket.into(), Peer::Task(rank)).with_context(failed)?);
        Ok(theirs.into())
    }

    /// What tells the task of us. It must keep `socket`, its end, under the same number.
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
            variables.extend(pmix::variables(
                &self.ranks.name,
                rank,
                port.number,
                &self.pmix_directory,
            ));
        }
        variables
    }

    /// Answers a bounded number of requests, without blocking; the descriptor stays readable
    /// while there are more. Only the first abort is returned.
    pub fn serve(&mut self) -> Result<(), Abort> {
        let mut events = [EpollEvent::empty(); TASKS_PER_TURN];
        let ready = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        let served = events[..ready].iter().try_for_each(|event| match event.data() {
            port @ (PMI_PORT | PMIX_PORT) => self.answer(port).map_err(Abort::of_ours),
            number => self.read(number).map(drop),
        });
        self.note(served)
    }

    /// An abort if the other tasks cannot finish without this one. A closed socket does not count
    /// as an end, because it comes before the task's exit status is known.
    pub fn task_ended(&mut self, rank: usize, status: u8) -> Result<(), Abort> {
        let mut its_own = self.of_rank[rank].into_iter().chain(self.of_pmix);
        let seen_off = its_own.try_for_each(|number| self.drain(number)).and_then(|()| {
            self.of_rank[rank].into_iter().for_each(|number| self.disconnect(number));
            self.exchange.as_mut().map_or(Ok(()), |exchange| exchange.task_ended(rank, status))
        });
        self.note(seen_off)
    }

    /// After an abort, calls stay unanswered: Open MPI would take a refusal for leave to run alone.
    fn note(&mut self, outcome: Result<(), Abort>) -> Result<(), Abort> {
        let Err(abort) = outcome else { return Ok(()) };
        for port in self.pmi_port.iter().chain(&self.pmix_port) {
            let _ = self.epoll.delete(&port.listener);
        }
        for caller in self.connections.values().filter(|it| it.peer == Peer::PmixCaller) {
            let _ = self.epoll.delete(&caller.socket);
        }
        let rank = abort.rank.map(|rank| self.ranks.first() + rank);
        self.exchange.take().map_or(Ok(()), |_| Err(Abort { rank, ..abort }))
    }

    fn add(&mut self, socket: OwnedFd, peer: Peer) -> nix::Result<u64> {
        self.last_number += 1;
        self.epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, self.last_number))?;
        self.connections.insert(self.last_number, Connection { socket, peer, input: Vec::new() });
        Ok(self.last_number)
    }

    fn answer(&mut self, which: u64) -> Result<()> {
        let most = getrlimit(Resource::RLIMIT_NOFILE)?.1;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let port = if which == PMI_PORT { &self.pmi_port } else { &self.pmix_port };
        let callers = port.as_ref().map_or(Ok(Vec::new()), Port::own_callers);
        let callers = callers.context("cannot answer the tasks' MPI library")?;
        for caller in callers {
            let peer = if which == PMI_PORT { Peer::Caller } else { Peer::PmixCaller };
            self.add(caller.into(), peer)?;
        }
        Ok(())
    }

    /// Any program of the user's may call the port by mistake, so only a task's greeting starts the
    /// PMIx server.
    fn hear_pmix_caller(&mut self, number: u64) -> Result<()> {
        if pmix::is_greeting(&self.connections[&number].socket, &self.ranks.name) {
            return self.start_pmix_server();
        }
        self.disconnect(number);
        Ok(())
    }

    /// Hands the PMIx port, and all who have called it so far, to a child.
    fn start_pmix_server(&mut self) -> Result<()> {
        self.ensure_other_nodes_in_reach()?;
        let Some(port) = self.pmix_port.take() else { return Ok(()) };
        self.epoll.delete(&port.listener)?;
        let mut callers = Vec::new();
        for (_, caller) in self.connections.extract_if(|_, it| it.peer == Peer::PmixCaller) {
            self.epoll.delete(&caller.socket)?;
            callers.push(TcpStream::from(caller.socket.try_clone()?));
            // The call stays open here too, in case the server fails: Open MPI would take a closed
            // call for leave to run alone.
            std::mem::forget(caller.socket);
        }
        let (directory, ranks) = (self.pmix_directory.clone(), self.ranks.clone());
        let made = DirBuilder::new().mode(0o700).create(&directory);
        made.with_context(|| format!("cannot make {}", directory.display()))?;
        let kept = callers.iter().map(AsRawFd::as_raw_fd).chain([port.listener.as_raw_fd()]);
        let number = self.start_child(kept.collect(), |launcher, keeper| {
            pmix::serve(&ranks, &directory, &port, callers, launcher, keeper)
        })?;
        self.of_pmix = Some(number);
        std::mem::forget(port);
        Ok(())
    }

    fn ensure_other_nodes_in_reach(&self) -> Result<()> {
        anyhow::ensure!(
            self.launcher.is_some() || !self.ranks.has_other_nodes(),
            "its program uses MPI, and only under Slurm's srun does steprun join several nodes' tasks; \
             start one copy for each rank, as in `mpirun -n {} steprun --per-rank ...`",
            self.ranks.total()
        );
        Ok(())
    }

    /// `work` has the descriptors `kept`, the way to the other nodes, and its connection to us.
    #[expect(unsafe_code)]
    fn start_child(
        &mut self,
        mut kept: Vec<RawFd>,
        work: impl FnOnce(Option<Client>, &UnixStream) -> Result<()>,
    ) -> Result<u64> {
        let (ours, theirs) = UnixStream::pair()?;
        kept.extend(self.launcher.iter().map(Client::descriptor).chain([theirs.as_raw_fd()]));
        let run = || {
            let _ = prctl::set_pdeathsig(Signal::SIGKILL);
            if let Err(error) = work(self.launcher.take(), &theirs) {
                let failure =
                    Message::new(Version::Two, "failed").with("why", format!("{error:#}"));
                let _ = (&theirs).write_all(&failure.encode());
            }
            0
        };
        // SAFETY: the keeper has one thread, and `kept` has all that the child uses.
        let child = unsafe { fork::spawn(kept, run) }.context("cannot make a process for MPI")?;
        self.children.push(child);
        Ok(self.add(ours.into(), Peer::Child)?)
    }

    fn share(&mut self, keys: &[u8]) -> Result<()> {
        self.ensure_other_nodes_in_reach()?;
        self.rounds += 1;
        let (round, ranks) = (self.rounds, self.ranks.clone());
        let gather = |launcher: Option<Client>, mut keeper: &UnixStream| {
            let all =
                launcher.context("no launcher")?.gather(&ranks, &format!("k{round}"), keys)?;
            let last = Message::new(Version::Two, "gathered").encode();
            Ok(keeper.write_all(&[all.concat(), last].concat())?)
        };
        self.start_child(Vec::new(), gather).map(drop)
    }

    fn drain(&mut self, number: u64) -> Result<(), Abort> {
        for _ in 0..LAST_READS {
            if !self.read(number)? {
                break;
            }
        }
        Ok(())
    }

    /// Whether there was anything to read.
    fn read(&mut self, number: u64) -> Result<bool, Abort> {
        let Some(connection) = self.connections.get_mut(&number) else { return Ok(false) };
        if connection.peer == Peer::PmixCaller {
            return self.hear_pmix_caller(number).map(|()| false).map_err(Abort::of_ours);
        }
        let mut bytes = [0; READ_BYTES];
        let count = match recv(connection.socket.as_raw_fd(), &mut bytes, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(false),
            Ok(0) | Err(_) => {
                let is_child = connection.peer == Peer::Child;
                self.disconnect(number);
                let lost = || Abort::of_ours(anyhow::anyhow!("a process that serves MPI has died"));
                return if is_child { Err(lost()) } else { Ok(false) };
            }
            Ok(count) => count,
        };
        if self.exchange.is_some() {
            connection.input.extend(&bytes[..count]);
        }
        while let Some(connection) = self.connections.get_mut(&number) {
            let peer = connection.peer;
            match (Message::take(&mut connection.input), peer) {
                (Ok(None), _) => break,
                (Ok(Some(request)), _) => self.handle(number, peer, request)?,
                (Err(sent), Peer::Task(rank)) => return Err(Abort::garbled(rank, &sent)),
                (Err(_), _) => self.disconnect(number),
            }
        }
        Ok(true)
    }

    fn handle(&mut self, number: u64, peer: Peer, request: Message) -> Result<(), Abort> {
        let Some(exchange) = &mut self.exchange else { return Ok(()) };
        let is_last = peer == Peer::Child && request.text("cmd") == Some("gathered");
        match peer {
            Peer::Caller | Peer::PmixCaller => return self.greet(number, request),
            Peer::Task(rank) => exchange.handle(rank, request)?,
            Peer::Child => exchange.hear(&request)?,
        }
        let to_share = exchange.to_share.take();
        for (to, reply) in std::mem::take(&mut exchange.outbox) {
            if self.of_rank[to].is_some_and(|number| self.overflows(number, &reply)) {
                return Err(Abort::garbled(to, "requests without reading the replies"));
            }
        }
        if is_last {
            self.disconnect(number);
        }
        to_share.map_or(Ok(()), |keys| self.share(&keys).map_err(Abort::of_ours))
    }

    /// A caller says its rank first under PMI-1, and second under PMI-2.
    fn greet(&mut self, number: u64, request: Message) -> Result<(), Abort> {
        let line = |command| Message::new(Version::One, command);
        if request.text("cmd") == Some("init") {
            let reply = line("response_to_init").with("rc", "0").with("pmi_version", "2");
            self.overflows(number, &reply.with("pmi_subversion", "0"));
            return Ok(());
        }
        let id = request.text("pmiid").or(request.text("pmirank")).and_then(|id| id.parse().ok());
        let rank = id.and_then(|id: usize| id.checked_sub(self.ranks.first()));
        let Some(rank) = rank.filter(|&rank| rank < self.ranks.here()) else {
            self.disconnect(number);
            return Ok(());
        };
        self.ensure_other_nodes_in_reach().map_err(Abort::of_ours)?;
        self.of_rank[rank].map_or(Ok(()), |earlier| self.drain(earlier))?;
        if self.of_rank[rank].is_some() {
            return Err(Abort::two_programs(rank));
        }
        self.of_rank[rank] = Some(number);
        self.connections.entry(number).and_modify(|it| it.peer = Peer::Task(rank));
        if request.version == Version::Two {
            return self.handle(number, Peer::Task(rank), request);
        }
        let facts =
            [("size", self.ranks.total()), ("rank", self.ranks.first() + rank), ("debug", 0)];
        let facts = facts.map(|(key, value)| line("set").with(key, value.to_string()));
        for reply in [line("initack")].iter().chain(&facts) {
            self.overflows(number, reply);
        }
        Ok(())
    }

    /// Sends `reply`. Clients wait for each reply, so one whose socket is full is broken.
    fn overflows(&self, number: u64, reply: &Message) -> bool {
        let (bytes, flags) = (reply.encode(), MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
        match self.connections.get(&number).map(|it| send(it.socket.as_raw_fd(), &bytes, flags)) {
            Some(Ok(sent)) => sent < bytes.len(),
            outcome => outcome == Some(Err(Errno::EAGAIN)),
        }
    }

    fn disconnect(&mut self, number: u64) {
        if let Some(connection) = self.connections.remove(&number) {
            // Closing is not enough while a fork of ours has the socket too.
            let _ = self.epoll.delete(&connection.socket);
            if let Peer::Task(rank) = connection.peer {
                self.of_rank[rank] = None;
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        for &child in &self.children {
            fork::signal(child, libc::SIGKILL);
            let _ = process::reap(child);
        }
        let _ = self.of_pmix.map(|_| fs::remove_dir_all(&self.pmix_directory));
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
