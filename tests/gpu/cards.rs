//! Lists the machine's GPUs, as NVML and CUDA give them to a program that steprun did not start.

use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use support::{Run, Site};

/// How long NVML took to start, and then to give a handle for every card. Without persistence mode,
/// these calls wake the GPUs.
pub static START_TIMES: OnceLock<[Duration; 2]> = OnceLock::new();

/// The NVML handle that the tests themselves use. It stays initialised, which keeps the GPUs awake
/// and spares each task the seconds that a GPU can take to wake.
pub static NVML: LazyLock<Nvml> = LazyLock::new(|| {
    let began = Instant::now();
    let nvml = Nvml::init().expect("these tests need NVIDIA's driver and NVML");
    let to_start = began.elapsed();
    for index in 0..nvml.device_count().unwrap() {
        let _ = nvml.device_by_index(index);
    }
    START_TIMES.set([to_start, began.elapsed() - to_start]).unwrap();
    nvml
});

pub struct Card {
    pub uuid: String,
    /// The card's PCI address, as sysfs spells it.
    pub pci: String,
    pub device: Device<'static>,
}

/// Returns the card with this NVML index, or `None` if this process may not open it.
fn card_at(index: u32) -> Option<Card> {
    let device = match NVML.device_by_index(index) {
        Err(NvmlError::NoPermission) => return None,
        device => device.unwrap(),
    };
    let at = device.pci_info().unwrap();
    let pci = format!("{:04x}:{:02x}:{:02x}.0", at.domain, at.bus, at.device);
    Some(Card { uuid: device.uuid().unwrap(), pci, device })
}

/// Returns the cards that this process can open, in PCI order.
pub fn nvml_cards() -> Vec<Card> {
    let mut cards: Vec<Card> = (0..NVML.device_count().unwrap()).filter_map(card_at).collect();
    cards.sort_by(|a, b| a.pci.cmp(&b.pci));
    cards
}

/// The cards that the tests use, of which there is at least one. The first use checks that CUDA
/// works on exactly the cards that NVML shows.
pub static CARDS: LazyLock<Vec<Card>> = LazyLock::new(|| {
    let cards = nvml_cards();
    assert!(!cards.is_empty(), "these tests need a GPU, and NVML shows none");
    let probe = Site::new().discovering_gpus().command("probe").run().succeeds();
    let mut shown: Vec<&str> = probe.stdout.trim().split(',').collect();
    shown.sort_by_key(|uuid| cards.iter().position(|card| card.uuid == *uuid));
    assert_eq!(shown.join(","), uuids(&cards), "CUDA and NVML differ; is MIG on?");
    cards
});

/// Returns the cards' UUIDs, separated by commas as the test program `probe` prints them.
pub fn uuids<'a>(cards: impl IntoIterator<Item = &'a Card>) -> String {
    cards.into_iter().map(|card| card.uuid.as_str()).collect::<Vec<_>>().join(",")
}
