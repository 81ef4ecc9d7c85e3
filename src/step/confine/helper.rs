//! steprun's connection to the root process that makes a step's cgroups for it.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use steprun_cgroup::{CgroupSpec, Offer};
use steprun_helper::protocol::client::{Closed, ask, connect};
use steprun_helper::protocol::{Channel, Reply, Request};

/// Either the `steprun-helper` daemon, or a root process that serves this step alone (a private
/// session).
pub struct Helper {
    /// The socket of the `steprun-helper` daemon. `None` means that a root process serves this step
    /// alone, and there can be no second connection to it.
    socket: Option<PathBuf>,
    /// The request that asks the root helper what it can enforce. It must be the first on each
    /// connection.
    probe: Request,
    /// A connection to the root helper on which `probe` has been answered, and no cgroups have been
    /// made yet.
    channel: RefCell<Option<Channel>>,
}

impl Helper {
    /// Connects to the `steprun-helper` daemon, and asks what it can enforce. Returns `None` if
    /// there is no socket, which means that the site has not installed the daemon.
    pub fn connect_to_daemon(socket: &Path, probe: Request) -> Result<Option<(Self, Offer)>> {
        let channel = match connect(socket) {
            Ok(channel) => channel,
            Err(error) if error.downcast_ref() == Some(&Errno::ENOENT) => return Ok(None),
            Err(error) => return Err(error),
        };
        let (mut helper, offer) = Self::over(channel, probe)?;
        helper.socket = Some(socket.into());
        Ok(Some((helper, offer)))
    }

    /// Asks the root process at the other end of `channel` what it can enforce.
    pub fn over(channel: Channel, probe: Request) -> Result<(Self, Offer)> {
        let Reply::Offer(offer) = ask(&channel, &probe)? else {
            bail!("the helper gave a wrong answer")
        };
        Ok((Self { socket: None, probe, channel: RefCell::new(Some(channel)) }, offer))
    }

    pub fn is_daemon(&self) -> bool {
        self.socket.is_some()
    }

    /// Closes the connection to the `steprun-helper` daemon, which limits how many connections each
    /// user has open. [`Self::create`] connects again. A connection to a root process that serves
    /// only this step is kept.
    pub fn disconnect(&self) {
        if self.is_daemon() {
            self.channel.take();
        }
    }

    /// Asks the root helper to make the cgroups of `spec`. Returns the connection that belongs to
    /// them, and the reply.
    pub fn create(&self, spec: CgroupSpec) -> Result<(Channel, Reply)> {
        let request = Request::Create(spec);
        if let Some(channel) = self.channel.take() {
            match ask(&channel, &request) {
                Ok(reply) => return Ok((channel, reply)),
                // `steprun-helper` has closed an idle connection or has been restarted, so connect
                // again.
                Err(error) if self.is_daemon() && error.is::<Closed>() => {}
                Err(error) => return Err(error),
            }
        }
        let socket = self.socket.as_deref().context("root's session has ended")?;
        let channel = connect(socket)?;
        ask(&channel, &self.probe)?;
        let reply = ask(&channel, &request)?;
        Ok((channel, reply))
    }
}
