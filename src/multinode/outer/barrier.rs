//! Lets the copies of steprun on a step's nodes wait for each other before any starts a task. The
//! copies talk through the PMI socket of the `srun` or `mpirun` that started them.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, bail};
use steprun_plan::message::Refusal;
use steprun_pmi as pmi;

use super::number;

/// Returns the variables that tell an MPI program where its PMI or PMIx server is. Tasks must not
/// inherit these if steprun has already used the PMI socket of the `srun` or `mpirun` that started
/// it.
pub fn pmi_variables() -> impl Iterator<Item = &'static str> {
    "PMI_FD PMI_RANK PMI_SIZE PMI_JOBID PMI_PORT PMI_ID PMIX_NAMESPACE PMIX_RANK PMIX_VERSION \
     PMIX_SERVER_URI PMIX_SERVER_URI2 PMIX_SERVER_URI21 PMIX_SERVER_URI3 PMIX_SERVER_URI4 \
     PMIX_SERVER_URI41 PMIX_SERVER_URI5 PMIX_SERVER_URI51"
        .split(' ')
}

/// The PMI key under which the steprun on a node that refuses the step puts its host's name.
const REFUSED: &str = "steprun-refused";
const UNREACHABLE: &str = "cannot reach the step's other nodes through the launcher's PMI_FD";

/// A barrier among the steprun processes that `srun` or `mpirun` has started for one step.
///
/// If this value is dropped without [`Self::into_client`], the other processes learn at their next
/// [`Self::agree`] that this one has refused the step.
pub struct NodeBarrier {
    client: Option<pmi::Client>,
    /// How many times the step's steprun processes have met at this barrier. Each meeting uses a
    /// new PMI key, since `srun` or `mpirun` need not allow a key to be put twice.
    round: usize,
}

impl NodeBarrier {
    /// Connects to the PMI socket of the `srun` or `mpirun` that started this process. Returns
    /// `None` if `PMI_FD` is not set.
    pub fn join() -> Result<Option<Self>> {
        let Some(descriptor) = number(&["PMI_FD"])? else { return Ok(None) };
        let socket = steprun_sys::descriptor::claim(descriptor as i32).context(UNREACHABLE)?;
        let client = pmi::Client::new(OwnedFd::from(socket).into()).context(UNREACHABLE)?;
        Ok(Some(Self { client: Some(client), round: 0 }))
    }

    /// Waits for all the step's steprun processes, and fails if any has refused the step. One of
    /// them may pass a `word`, which is returned to all of them.
    pub fn agree(&mut self, word: Option<&str>) -> Result<Option<String>> {
        let mut client = self.client.take().context(UNREACHABLE)?;
        self.round += 1;
        let key = &format!("steprun-word-{}", self.round);
        let (refuser, word) = exchange(&mut client, key, word).context(UNREACHABLE)?;
        if let Some(host) = refuser {
            let _ = client.finalize();
            bail!(Refusal::bad_launcher(format!(
                "the step was refused on {host}, so it starts nowhere"
            )));
        }
        self.client = Some(client);
        Ok(word)
    }

    /// Ends the barrier and returns its PMI connection, through which the tasks' MPI library can
    /// reach the other nodes.
    pub fn into_client(mut self) -> Option<pmi::Client> {
        self.client.take()
    }
}

/// Meets the step's other steprun processes once at the PMI barrier. Returns the host of one that
/// has refused the step, and the value of `key`.
fn exchange(
    client: &mut pmi::Client,
    key: &str,
    word: Option<&str>,
) -> Result<(Option<String>, Option<String>)> {
    if let Some(word) = word {
        client.put(key, word)?;
    }
    client.barrier()?;
    let refuser = client.get(REFUSED)?;
    let word = client.get(key)?;
    // Without a second barrier, a quick node could publish a refusal for the next round while a
    // slow node is still reading this round's PMI keys.
    client.barrier()?;
    Ok((refuser, word))
}

/// Meets the step's other steprun processes at their next PMI barrier, to tell them that this one
/// has refused the step.
fn announce_refusal(mut client: pmi::Client) -> Result<()> {
    client.put(REFUSED, &host_name())?;
    client.barrier()?;
    client.barrier()?;
    client.finalize()
}

impl Drop for NodeBarrier {
    fn drop(&mut self) {
        if let Some(client) = self.client.take() {
            let _ = announce_refusal(client);
        }
    }
}

pub fn host_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}
