//! NVIDIA's GPUs under WSL2 and gVisor, which have the driver's devices and not its procfs.

use super::{Found, nvidia};
use crate::message::Notice;
use crate::node::tree::Tree;
use crate::node::{Gpu, nvml, one_line};

pub(super) fn find(tree: &Tree, found: &mut Found) {
    let signs = ["dev/nvidiactl", "dev/dxg"];
    let Some(sign) = signs.into_iter().find(|sign| tree.live && tree.has(sign)) else { return };
    match nvml::all_cards() {
        Ok(answers) => found.gpus.extend(answers.iter().flat_map(gpus)),
        Err(error) => found.notices.push(Notice::warning(format!(
            "/{sign} is there, but /proc/driver/nvidia lists no GPU, and NVML cannot either: {}; \
             to do without GPUs, set `gpu = []` in the config",
            one_line(format!("{error:#}"))
        ))),
    }
}

/// The card's MIG instances, or else the card.
fn gpus(answer: &nvml::Answer) -> Vec<Gpu> {
    let mut gpus = vec![Gpu::default()];
    if let Ok(card) = answer {
        let device = card.minor.map(nvidia::device).filter(|device| device.file.exists());
        let whole =
            Gpu { pci: card.pci.clone(), devices: Vec::from_iter(device), ..Gpu::default() }
                .with_model(Some(&card.name));
        gpus = card.instances.iter().map(|instance| whole.part(instance.part)).collect();
        if gpus.is_empty() {
            gpus.push(whole);
        }
    }
    gpus.iter_mut().for_each(|gpu| gpu.learn(answer));
    gpus
}
