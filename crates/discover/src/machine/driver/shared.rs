//! Shares one driver process, the child that calls GPU drivers, among several *askers*, such as the
//! steps of one `--array`.
//!
//! A server process stands between the askers and the driver process. The server never calls a
//! driver itself, so it can replace a hung driver process and remember which cards do not answer.
//! The askers inherit one socket to the server. Over that socket, each asker passes a new socket
//! for every round of questions. So no asker can read another's answers, or leave half a message
//! behind when it is killed.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

use super::process::{Channel, Child};
use super::session::Session;
use super::{Answer, Limits, Question};

/// A process that asks GPU drivers through a server shared with other processes waits this many
/// times the usual timeout for each answer, since the server may be answering the others first.
const TIMEOUTS_IN_A_QUEUE: u32 = 4;
/// How long the server that shares access to GPU drivers waits to read from or write to a client. A
/// client that has been stopped must not hold up the others.
const ASKER_LIMIT: Duration = Duration::from_secs(1);

/// A connection to the server through which several processes share one child that calls GPU
/// drivers. Forks inherit the connection.
pub struct SharedSession {
    socket: UnixStream,
    server: Child,
    /// The process for calling GPU drivers that was already running when this process started the
    /// server that shares it with other processes. It is still a child of this process, which must
    /// reap it.
    _first_process: Option<Child>,
}

impl SharedSession {
    /// Forks the server through which several processes ask GPU drivers. The server takes over from
    /// `session` the child process that makes the driver calls.
    pub fn start(mut session: Session) -> io::Result<Self> {
        let (server, socket) = Child::start(session.descriptor(), |it| serve(&it, &mut session))?;
        Ok(Self { socket, server, _first_process: session.into_child() })
    }

    /// Whether the shared server for questions to GPU drivers is still running. In any process but
    /// the server's parent, the answer is false.
    pub fn is_running(&self) -> bool {
        self.server.is_running()
    }

    pub fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub fn ask(&self, questions: &[Question], limits: Limits) -> io::Result<Vec<Answer>> {
        let (ours, theirs) = UnixStream::pair()?;
        let limit = limits.start * TIMEOUTS_IN_A_QUEUE;
        ours.set_write_timeout(Some(limit))?;
        let mut channel = Channel::new(ours);
        channel.send(&(questions, limits))?;
        let passed = [theirs.as_raw_fd()];
        let rights = [ControlMessage::ScmRights(&passed)];
        let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
        sendmsg::<()>(self.descriptor(), &[IoSlice::new(&[0])], &rights, flags, None)?;
        drop(theirs);
        questions.iter().map(|_| channel.receive(Some(limit))).collect()
    }
}

fn serve(socket: &UnixStream, session: &mut Session) {
    session.inherit();
    while let Some(asker) = next_asker(socket) {
        // A process that has questions for the GPU drivers may have been killed. A failure to
        // answer one such process must not affect the others.
        let _ = serve_one(asker, session);
    }
}

fn serve_one(asker: UnixStream, session: &mut Session) -> io::Result<()> {
    asker.set_write_timeout(Some(ASKER_LIMIT))?;
    let mut channel = Channel::new(asker);
    let (questions, limits): (Vec<Question>, Limits) = channel.receive(Some(ASKER_LIMIT))?;
    for question in &questions {
        channel.send(&session.ask(question, limits))?;
    }
    Ok(())
}

/// Waits for a process with questions for the GPU drivers to send a new socket's descriptor over
/// `socket`, which all those client processes share. Returns `None` once every client has closed
/// the shared socket.
#[expect(unsafe_code)]
fn next_asker(socket: &UnixStream) -> Option<UnixStream> {
    let mut byte = [0];
    let mut buffers = [IoSliceMut::new(&mut byte)];
    let mut space = nix::cmsg_space!(RawFd);
    let message =
        recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut space), MsgFlags::empty())
            .ok()?;
    let ControlMessageOwned::ScmRights(passed) = message.cmsgs().ok()?.next()? else { return None };
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Some(unsafe { UnixStream::from_raw_fd(*passed.first()?) })
}
