//! The copies of one step meet through their launcher's PMI socket, before any starts a task.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, bail};
use steprun_plan::message::Refusal;

use super::number;
use crate::pmi;

/// What tells a program of a PMI server. Tasks must not inherit one that is used up.
pub fn pmi_variables() -> impl Iterator<Item = &'static str> {
    "PMI_FD PMI_RANK PMI_SIZE PMI_JOBID PMI_PORT PMI_ID PMIX_NAMESPACE PMIX_RANK PMIX_VERSION \
     PMIX_SERVER_URI PMIX_SERVER_URI2 PMIX_SERVER_URI21 PMIX_SERVER_URI3 PMIX_SERVER_URI4 \
     PMIX_SERVER_URI41 PMIX_SERVER_URI5 PMIX_SERVER_URI51"
        .split(' ')
}

const REFUSED: &str = "steprun-refused";
const UNREACHABLE: &str = "cannot reach the step's other nodes through the launcher's PMI_FD";

/// Dropped before `into_client`, it tells the other copies at their next `agree` that this one has refused.
pub struct NodeBarrier {
    client: Option<pmi::Client>,
    /// Each round's word has its own key, as a launcher need not let a key be put twice.
    round: usize,
}

impl NodeBarrier {
    /// `None` if the launcher gave us no socket.
    pub fn join() -> Result<Option<Self>> {
        let Some(descriptor) = number(&["PMI_FD"])? else { return Ok(None) };
        let socket = steprun_sys::descriptor::claim(descriptor as i32).context(UNREACHABLE)?;
        let client = pmi::Client::new(OwnedFd::from(socket).into()).context(UNREACHABLE)?;
        Ok(Some(Self { client: Some(client), round: 0 }))
    }

    /// Waits for every copy, and fails if any refused. One copy may bring a word for all.
    pub fn agree(&mut self, word: Option<&str>) -> Result<Option<String>> {
        let mut client = self.client.take().context(UNREACHABLE)?;
        self.round += 1;
        let key = &format!("steprun-word-{}", self.round);
        let mut exchange = || -> Result<_> {
            word.map(|word| client.put(key, word)).transpose()?;
            client.barrier()?;
            let heard = (client.get(REFUSED)?, client.get(key)?);
            // Or a quick copy's refusal in the next round could be heard by a slow one in this.
            client.barrier().map(|()| heard)
        };
        let (refuser, word) = exchange().context(UNREACHABLE)?;
        if let Some(host) = refuser {
            let _ = client.finalize();
            bail!(Refusal::bad_launcher(format!(
                "the step was refused on {host}, so it starts nowhere"
            )));
        }
        self.client = Some(client);
        Ok(word)
    }

    /// For the tasks' MPI library to reach the other nodes by.
    pub fn into_client(mut self) -> Option<pmi::Client> {
        self.client.take()
    }
}

impl Drop for NodeBarrier {
    fn drop(&mut self) {
        if let Some(mut client) = self.client.take() {
            let told = client.put(REFUSED, &host_name()).and_then(|()| client.barrier());
            let _ = told.and_then(|()| client.barrier()).and_then(|()| client.finalize());
        }
    }
}

pub fn host_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}
