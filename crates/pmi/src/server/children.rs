//! The child processes of the PMI server, which do the work that could block the step's supervising
//! process.
//!
//! One child serves PMIx, from the first PMIx call until the step ends. Another child is started
//! for each PMI barrier of a step on several nodes, to swap keys with the other nodes. Each child
//! reports to the server over a socket, in PMI-2 messages.

use std::fs::DirBuilder;
use std::io::Write;
use std::net::TcpStream;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use steprun_sys::fork;

use super::{ConnectionId, Peer, Server};
use crate::wire::{Message, Version};
use crate::{Client, pmix};

impl Server {
    /// Hands the PMIx port, and all the connections to it so far, to a child that serves PMIx.
    pub(super) fn start_pmix_server(&mut self) -> Result<()> {
        self.ensure_other_nodes_in_reach()?;
        let Some(port) = self.pmix_port.take() else { return Ok(()) };
        self.epoll.delete(&port.listener)?;

        let mut callers = Vec::new();
        for (_, caller) in self.connections.extract_if(|_, other| other.peer == Peer::PmixCaller) {
            self.epoll.delete(&caller.socket)?;
            callers.push(TcpStream::from(caller.socket.try_clone()?));
            // This process keeps its own descriptor of the task's connection, in case the child
            // that serves PMIx fails. If the connection were closed, Open MPI would run each task
            // alone, as rank 0 of a world of its own.
            std::mem::forget(caller.socket);
        }

        let directory = self.pmix_directory.clone();
        let made = DirBuilder::new().mode(0o700).create(&directory);
        made.with_context(|| format!("cannot make {}", directory.display()))?;

        let ranks = self.ranks.clone();
        let mut kept: Vec<RawFd> = callers.iter().map(AsRawFd::as_raw_fd).collect();
        kept.push(port.listener.as_raw_fd());
        let connection = self.start_child(kept, |launcher, keeper| {
            pmix::serve(&ranks, &directory, &port, callers, launcher, keeper)
        })?;
        self.pmix_server = Some(connection);

        // This process keeps the PMIx port open after handing it to the child process that serves
        // PMIx, so that no task's connection is ever refused.
        std::mem::forget(port);
        Ok(())
    }

    /// Starts a child that sends `keys` to the step's other nodes, and reports every node's PMI
    /// keys back to this process.
    pub(super) fn start_sharing(&mut self, keys: &[u8]) -> Result<()> {
        self.ensure_other_nodes_in_reach()?;
        self.barriers += 1;
        let round = format!("k{}", self.barriers);
        let ranks = self.ranks.clone();
        self.start_child(Vec::new(), |launcher, mut keeper| {
            let mut reports =
                launcher.context("no launcher")?.gather(&ranks, &round, keys)?.concat();
            reports.extend(Message::new(Version::Two, "gathered").encode());
            Ok(keeper.write_all(&reports)?)
        })?;
        Ok(())
    }

    /// Fails if the step has other nodes, and there is no `srun` or `mpiexec` above steprun to
    /// reach them through.
    pub(super) fn ensure_other_nodes_in_reach(&self) -> Result<()> {
        ensure!(
            self.launcher.is_some() || !self.ranks.has_other_nodes(),
            "its program uses MPI, and only under Slurm's srun does steprun join several nodes' tasks; \
             start one copy for each rank, as in `mpirun -n {} steprun --per-rank ...`",
            self.ranks.total()
        );
        Ok(())
    }

    /// Forks a child that runs `work`, and returns the id of the PMI server's connection to the
    /// child.
    ///
    /// `work` is given the connection to the `srun` or `mpiexec` that started steprun, and the
    /// child's end of the connection to the server. Besides those, the child has only the
    /// descriptors `kept`.
    #[expect(unsafe_code)]
    fn start_child(
        &mut self,
        mut kept: Vec<RawFd>,
        work: impl FnOnce(Option<Client>, &UnixStream) -> Result<()>,
    ) -> Result<ConnectionId> {
        let (servers_end, childs_end) = UnixStream::pair()?;
        kept.push(childs_end.as_raw_fd());
        kept.extend(self.launcher.as_ref().map(Client::descriptor));

        // SAFETY: this process has one thread, and `kept` has every descriptor that the child uses.
        let spawned = unsafe {
            fork::spawn(kept, || {
                let _ = prctl::set_pdeathsig(Signal::SIGKILL);
                if let Err(error) = work(self.launcher.take(), &childs_end) {
                    let _ = (&childs_end).write_all(&Message::failure_report(&error).encode());
                }
                0
            })
        };
        self.children.push(spawned.context("cannot make a process for MPI")?);
        Ok(self.add(servers_end.into(), Peer::Child)?)
    }
}
