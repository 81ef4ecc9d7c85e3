//! The machine's GPUs, as NVML and CUDA give them to a program that steprun did not start.

use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use crate::support::{Run, Site};

/// How long NVML took to start, and then to give a handle for every card. Without persistence mode,
/// those wake the GPUs.
pub static START_TIMES: OnceLock<[Duration; 2]> = OnceLock::new();

/// It stays started, which spares each task the seconds that a GPU can take to wake.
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
    /// As sysfs spells it.
    pub pci: String,
    pub device: Device<'static>,
}

/// Those that this process can open, in PCI order.
pub fn nvml_cards() -> Vec<Card> {
    let card = |index| {
        let device = match NVML.device_by_index(index) {
            Err(NvmlError::NoPermission) => return None,
            device => device.unwrap(),
        };
        let at = device.pci_info().unwrap();
        let pci = format!("{:04x}:{:02x}:{:02x}.0", at.domain, at.bus, at.device);
        Some(Card { uuid: device.uuid().unwrap(), pci, device })
    };
    let mut cards: Vec<Card> = (0..NVML.device_count().unwrap()).filter_map(card).collect();
    cards.sort_by(|a, b| a.pci.cmp(&b.pci));
    cards
}

/// The same, once CUDA has been seen to work on just those. There is at least one.
pub static CARDS: LazyLock<Vec<Card>> = LazyLock::new(|| {
    let cards = nvml_cards();
    assert!(!cards.is_empty(), "these tests need a GPU, and NVML shows none");
    let probe = Site::new().discovering_gpus().command("probe").run().succeeds();
    let mut shown: Vec<&str> = probe.stdout.trim().split(',').collect();
    shown.sort_by_key(|uuid| cards.iter().position(|card| card.uuid == *uuid));
    assert_eq!(shown.join(","), uuids(&cards), "CUDA and NVML differ; is MIG on?");
    cards
});

/// As the probe prints them.
pub fn uuids<'a>(cards: impl IntoIterator<Item = &'a Card>) -> String {
    cards.into_iter().map(|card| card.uuid.as_str()).collect::<Vec<_>>().join(",")
}
