//! The tasks' sockets: one for each, behind one descriptor that the supervisor polls.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{MsgFlags, recv, send};

use super::Abort;
use super::exchange::Exchange;
use super::wire::Message;

const READ_BYTES: usize = 4096;
const TASKS_PER_TURN: usize = 64;
/// Enough for all that an ended task can have left in its socket. A child of it may write on.
const LAST_READS: usize = 64;

pub struct Server {
    epoll: Epoll,
    /// By rank.
    connections: Vec<Option<Connection>>,
    /// `None` after an abort.
    exchange: Option<Exchange>,
}

struct Connection {
    socket: UnixStream,
    /// The start of a message.
    input: Vec<u8>,
}

impl Server {
    /// `name` tells this step from others on the node: MPI libraries name shared memory after it.
    pub fn new(name: &str, tasks: usize) -> Result<Self> {
        Ok(Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).context("cannot serve PMI")?,
            connections: (0..tasks).map(|_| None).collect(),
            exchange: Some(Exchange::new(name, tasks)),
        })
    }

    /// The task's end of its socket, which closes on exec until the launcher says otherwise.
    pub fn connect(&mut self, rank: usize) -> Result<OwnedFd> {
        let failed = || format!("cannot make a PMI socket for task {rank}");
        let (socket, theirs) = UnixStream::pair().with_context(failed)?;
        let readable = EpollEvent::new(EpollFlags::EPOLLIN, rank as u64);
        self.epoll.add(&socket, readable).with_context(failed)?;
        self.connections[rank] = Some(Connection { socket, input: Vec::new() });
        Ok(theirs.into())
    }

    /// What tells the task of `socket`, its end, which it must keep under the same number.
    pub fn variables(&self, rank: usize, socket: &OwnedFd) -> [(&'static str, String); 3] {
        [
            ("PMI_FD", socket.as_raw_fd().to_string()),
            ("PMI_RANK", rank.to_string()),
            ("PMI_SIZE", self.connections.len().to_string()),
        ]
    }

    /// Answers a bounded number of requests, without blocking; the descriptor stays readable
    /// while there are more. Only the first abort is returned.
    pub fn serve(&mut self) -> Result<(), Abort> {
        let mut events = [EpollEvent::empty(); TASKS_PER_TURN];
        let ready = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        let served =
            events[..ready].iter().try_for_each(|it| self.read(it.data() as usize).map(drop));
        served.inspect_err(|_| self.exchange = None)
    }

    /// An abort if the other tasks cannot finish without this one. A closed socket does not count
    /// as an end, because it comes before the task's exit status is known.
    pub fn task_ended(&mut self, rank: usize, status: u8) -> Result<(), Abort> {
        self.see_off(rank, status).inspect_err(|_| self.exchange = None)
    }

    fn see_off(&mut self, rank: usize, status: u8) -> Result<(), Abort> {
        for _ in 0..LAST_READS {
            if !self.read(rank)? {
                break;
            }
        }
        self.disconnect(rank);
        self.exchange.as_mut().map_or(Ok(()), |exchange| exchange.task_ended(rank, status))
    }

    /// Whether there was anything to read.
    fn read(&mut self, rank: usize) -> Result<bool, Abort> {
        let Some(connection) = &mut self.connections[rank] else { return Ok(false) };
        let mut bytes = [0; READ_BYTES];
        let count = match recv(connection.socket.as_raw_fd(), &mut bytes, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(false),
            Ok(0) | Err(_) => {
                self.disconnect(rank);
                return Ok(false);
            }
            Ok(count) => count,
        };
        let Some(exchange) = &mut self.exchange else { return Ok(true) };
        connection.input.extend(&bytes[..count]);
        let mut input = std::mem::take(&mut connection.input);
        while let Some(request) =
            Message::take(&mut input).map_err(|it| Abort::garbled(rank, &it))?
        {
            exchange.handle(rank, request)?;
            for (to, reply) in exchange.outbox.drain(..) {
                if self.connections[to].as_ref().is_some_and(|it| it.overflows_with(&reply)) {
                    return Err(Abort::garbled(to, "requests without reading the replies"));
                }
            }
        }
        if let Some(connection) = &mut self.connections[rank] {
            connection.input = input;
        }
        Ok(true)
    }

    fn disconnect(&mut self, rank: usize) {
        if let Some(connection) = self.connections[rank].take() {
            // Closing is not enough while a fork of ours has the socket too.
            let _ = self.epoll.delete(&connection.socket);
        }
    }
}

impl Connection {
    /// Sends `reply`. Clients wait for each reply, so one whose socket is full is broken.
    fn overflows_with(&self, reply: &Message) -> bool {
        let bytes = reply.encode();
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        match send(self.socket.as_raw_fd(), &bytes, flags) {
            Ok(sent) => sent < bytes.len(),
            Err(error) => error == Errno::EAGAIN,
        }
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
