//! Defines the questions that steprun can put to its child process that calls GPU drivers, and the
//! loop in which that child answers.

use std::os::unix::net::UnixStream;

use nvml_wrapper::Nvml;
use serde::{Deserialize, Serialize};
use steprun_plan::node::{Gpu, Vendor};

use super::process::Channel;
use super::{Answer, DriverFailure, amd_activity, nvidia_procfs, nvml_activity, nvml_cards};
use crate::machine::tree::Tree;

/// A request to the child process that calls GPU drivers. Each variant's comment says what the
/// answer is.
#[derive(Clone, Serialize, Deserialize)]
pub enum Question {
    /// Starts NVML, unless NVML is running already. The answer is `()`.
    StartNvml,
    /// Asks for the text of the procfs file of the NVIDIA card at this PCI address.
    Information(String),
    /// Asks how many cards NVML lists.
    CardCount,
    /// Asks for the facts ([`nvml_cards::Card`]) about the card with this index in NVML.
    CardByIndex(u32),
    /// Asks for the facts ([`nvml_cards::Card`]) about the NVIDIA card at this PCI address.
    CardByAddress(String),
    /// Asks for the GPU's load, memory and processes, as an
    /// [`Activity`](super::snapshot::Activity).
    Activity(Box<Gpu>),
}

impl Question {
    pub(super) fn needs_nvml(&self) -> bool {
        match self {
            Self::Information(_) => false,
            Self::Activity(gpu) => gpu.vendor == Vendor::Nvidia,
            _ => true,
        }
    }

    /// Names what is to blame if the question hangs the driver: one card, or NVML as a whole.
    pub(super) fn subject(&self) -> String {
        match self {
            Self::StartNvml | Self::CardCount => "NVML".into(),
            Self::CardByIndex(index) => index.to_string(),
            Self::Information(address) => format!("procfs {address}"),
            Self::CardByAddress(address) => address.clone(),
            Self::Activity(gpu) => gpu.pci.clone().unwrap_or_default(),
        }
    }
}

/// The main loop of the child process that calls GPU drivers. It first sends an empty message to
/// show that it has started, and then answers questions until the socket closes.
pub fn answer_all(socket: UnixStream) {
    let mut channel = Channel::new(socket);
    let mut library = None;
    let mut sent = channel.send(&());
    while sent.is_ok()
        && let Ok(question) = channel.receive(None)
    {
        sent = channel.send(&answer(&question, &mut library));
    }
}

fn answer(question: &Question, library: &mut Option<Nvml>) -> Answer {
    match question {
        Question::StartNvml => encode(started(library).map(drop)),
        Question::Information(address) => {
            let text = nvidia_procfs::information(&Tree::live(), address);
            encode(text.map_err(|error| DriverFailure::Error(format!("{error:#}"))))
        }
        Question::CardCount => {
            encode(started(library)?.device_count().map_err(nvml_cards::failure))
        }
        Question::CardByIndex(index) => {
            encode(nvml_cards::describe(started(library)?.device_by_index(*index)))
        }
        Question::CardByAddress(address) => {
            encode(nvml_cards::describe(started(library)?.device_by_pci_bus_id(address.as_str())))
        }
        Question::Activity(gpu) if gpu.vendor == Vendor::Nvidia => {
            encode(nvml_activity::of(started(library)?, gpu))
        }
        Question::Activity(gpu) => encode(Ok(amd_activity::of(gpu))),
    }
}

/// Returns NVML, and starts it on the first call.
fn started(library: &mut Option<Nvml>) -> Result<&Nvml, DriverFailure> {
    match library {
        Some(nvml) => Ok(nvml),
        None => Ok(library.insert(nvml_cards::start()?)),
    }
}

fn encode(outcome: Result<impl Serialize, DriverFailure>) -> Answer {
    serde_json::to_value(outcome?).map_err(|error| DriverFailure::Error(error.to_string()))
}
