//! Asking root for a step's cgroups. No request waits for ever.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use steprun_cgroup::{CgroupSpec, Offer};
pub use steprun_helper::protocol::client::ask;
use steprun_helper::protocol::client::{Closed, connect};
use steprun_helper::protocol::{Channel, Reply, Request};

pub struct Helper {
    /// `None` for a session that root has started for us alone.
    socket: Option<PathBuf>,
    probe: Request,
    channel: RefCell<Option<Channel>>,
}

impl Helper {
    /// `None` if there is no socket.
    pub fn at(socket: &Path, probe: Request) -> Result<Option<(Self, Offer)>> {
        let channel = match connect(socket) {
            Err(error) if error.downcast_ref() == Some(&Errno::ENOENT) => return Ok(None),
            channel => channel?,
        };
        let (helper, offer) = Self::over(channel, probe)?;
        Ok(Some((Self { socket: Some(socket.into()), ..helper }, offer)))
    }

    pub fn over(channel: Channel, probe: Request) -> Result<(Self, Offer)> {
        let Reply::Offer(offer) = ask(&channel, &probe)? else { bail!("it gave a wrong answer") };
        Ok((Self { socket: None, probe, channel: Some(channel).into() }, offer))
    }

    /// Frees a connection, which counts against the user's limit. False for root's own session.
    pub fn disconnect(&self) -> bool {
        self.channel.borrow_mut().take_if(|_| self.socket.is_some());
        self.socket.is_some()
    }

    /// Returns the channel that the cgroups last by, and the answer.
    pub fn create(&self, spec: CgroupSpec) -> Result<(Channel, Reply)> {
        let request = Request::Create(spec);
        let over = |channel| ask(&channel, &request).map(|reply| (channel, reply));
        match (self.channel.take().map(over), &self.socket) {
            (Some(Err(error)), Some(_)) if error.is::<Closed>() => {}
            (Some(outcome), _) => return outcome,
            (None, _) => {}
        }
        // The helper has tired of waiting, or has been restarted.
        let channel = connect(self.socket.as_deref().context("root's session has ended")?)?;
        ask(&channel, &self.probe)?;
        over(channel)
    }
}
