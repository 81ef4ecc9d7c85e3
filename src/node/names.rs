//! The names that people and managers give GPUs: UUIDs, PCI addresses and types.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::{Node, NodeIndex};
use crate::message::{Refusal, ranges};

impl Node {
    /// The GPU with this UUID, unique UUID prefix or PCI address.
    pub fn find_gpu(&self, name: &str) -> Result<NodeIndex> {
        match self.gpus_named(name)?[..] {
            [gpu] => Ok(gpu),
            [] => bail!(
                Refusal::new(format!("this node has no GPU \"{name}\""))
                    .remedy("`stepctl node --json` lists each GPU's UUID and PCI address")
            ),
            ref several => bail!(
                Refusal::new(format!("\"{name}\" could be any of {}", spell_gpus(several)))
                    .remedy("name one by its whole UUID or its index")
            ),
        }
    }

    /// Every GPU that `name` could mean. A card's address or UUID means each of its parts.
    pub(super) fn gpus_named(&self, name: &str) -> Result<Vec<NodeIndex>, Refusal> {
        let name = name.trim().to_ascii_lowercase();
        let (card, part) = name.split_once('/').unwrap_or((&name, ""));
        if let Some(card) = pci_address(card) {
            let is_named = |&index: &NodeIndex| {
                self[index].pci.as_ref() == Some(&card)
                    && (part.is_empty() || self[index].part.is_some_and(|p| p.to_string() == part))
            };
            return Ok(self.gpu_indices().filter(is_named).collect());
        }
        let mut uuids = Vec::new();
        for index in self.gpu_indices() {
            let known = self.uuids_of(&self[index])?;
            uuids.extend(known.into_iter().map(|uuid| (index, uuid.to_ascii_lowercase())));
        }
        let is_whole = uuids.iter().any(|(_, uuid)| *uuid == name);
        // In `MIG-GPU-UUID/GI/CI`, it is the UUID that can be cut short.
        let is_abbreviated = |uuid: &str| {
            let its_part = uuid.split_once('/').map_or("", |(_, part)| part);
            !card.is_empty() && uuid.starts_with(card) && (part.is_empty() || part == its_part)
        };
        uuids.retain(|(_, uuid)| *uuid == name || !is_whole && is_abbreviated(uuid));
        uuids.dedup_by_key(|(index, _)| *index);
        Ok(uuids.into_iter().map(|(index, _)| index).collect())
    }

    /// A name that every process on this machine agrees on. The PCI address comes first because
    /// the driver tells a UUID only to some processes, at some times.
    pub fn gpu_identity(&self, index: NodeIndex) -> String {
        let gpu = &self[index];
        let device = || gpu.devices.last().map(|it| format!("char-{}:{}", it.major, it.minor));
        gpu.address().or_else(device).or_else(|| gpu.uuid.clone()).unwrap_or(index.to_string())
    }
}

/// `no GPU`, `GPU 2`, `GPUs 0-1,3`.
pub fn spell_gpus(gpus: &[NodeIndex]) -> String {
    let indices: BTreeSet<usize> = gpus.iter().map(|gpu| gpu.0).collect();
    match indices.len() {
        0 => "no GPU".into(),
        1 => format!("GPU {}", ranges(indices)),
        _ => format!("GPUs {}", ranges(indices)),
    }
}

/// `text` as sysfs would write it, if it is a PCI address: `00000000:3B:00.0` or `3b:00.0`.
pub fn pci_address(text: &str) -> Option<String> {
    let hex = |digits: &str, most: u32| {
        let number = u32::from_str_radix(digits, 16).ok()?;
        (number <= most && !digits.starts_with('+')).then_some(number)
    };
    let (rest, function) = text.split_once('.')?;
    let (rest, slot) = rest.rsplit_once(':')?;
    let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
    let (domain, bus) = (hex(domain, u32::MAX)?, hex(bus, 0xff)?);
    Some(format!("{domain:04x}:{bus:02x}:{:02x}.{}", hex(slot, 0x1f)?, hex(function, 7)?))
}

/// The short name that sites give a model: `v100` for `Tesla V100-SXM2-16GB`.
pub fn type_of_model(model: &str) -> Option<String> {
    const BRANDS: [&str; 12] = [
        "nvidia", "tesla", "geforce", "quadro", "amd", "radeon", "instinct", "intel", "r", "data",
        "center", "gpu",
    ];
    const EDITIONS: [&str; 5] = ["ti", "super", "ada", "xt", "xtx"];
    // The PCI database puts the chip first: `GV100GL [Tesla V100 SXM2 16GB]`.
    let product = model.rsplit('[').next()?.to_ascii_lowercase();
    let words = product.split(|c: char| !c.is_ascii_alphanumeric());
    let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();
    // ROCm SMI can cut a name's start: `deon Instinct MI50`.
    let is_brand = |(place, word): &(usize, &str)| {
        BRANDS.iter().any(|brand| brand == word || *place == 0 && brand.ends_with(word))
    };
    // What comes before the number's own brand is another product's: `Pro VII/Instinct MI50`.
    let numbered = words.iter().position(|word| word.contains(|c: char| c.is_ascii_digit()));
    let words = words.into_iter().enumerate();
    let brand = words.clone().take(numbered.unwrap_or(0)).rfind(is_brand);
    let words = words.skip(brand.map_or(0, |(place, _)| place)).filter(|word| !is_brand(word));
    let mut words = words.map(|(_, word)| word);
    let mut kind = String::new();
    for word in words.by_ref() {
        kind += word;
        if word.contains(|c: char| c.is_ascii_digit()) {
            break;
        }
    }
    kind.extend(words.take_while(|word| EDITIONS.contains(word)));
    // A type of digits alone would be read as a count.
    kind.contains(|c: char| c.is_ascii_alphabetic()).then_some(kind)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn models_get_the_types_that_sites_use() {
        for (model, kind) in [
            ("Tesla V100-SXM2-16GB", "v100"),
            ("GV100GL [Tesla V100 SXM2 16GB]", "v100"),
            ("NVIDIA H100 80GB HBM3", "h100"),
            ("NVIDIA GeForce GTX 1080 Ti", "gtx1080ti"),
            ("TITAN V", "titanv"),
            ("Quadro GP100", "gp100"),
            ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada"),
            ("AMD INSTINCT MI200 (MCM) OAM LC MBA HPE C2", "mi200"),
            ("stinct MI100", "mi100"),
            ("deon RX 7900 XTX", "rx7900xtx"),
            ("Vega 20 [Radeon Pro VII/Radeon Instinct MI50 32GB]", "mi50"),
            ("Intel(R) Data Center GPU Max 1550", "max1550"),
        ] {
            assert_eq!(type_of_model(model).as_deref(), Some(kind), "{model}");
        }
        assert_eq!(type_of_model("NVIDIA"), None);
    }

    #[test]
    fn pci_addresses_are_read_in_every_tools_spelling() {
        for text in ["0000:3b:00.0", "00000000:3B:00.0", "3b:00.0"] {
            assert_eq!(pci_address(text).as_deref(), Some("0000:3b:00.0"));
        }
        for text in ["", "3b:00", "0:3b:20.0", "0:3b:00.8", "0:0:3b:00.0", "+3:00.0", "GPU-3b"] {
            assert_eq!(pci_address(text), None, "{text}");
        }
    }

    #[test]
    fn a_gpu_is_found_by_a_name_that_fits_it_alone() {
        let node = Node::parse(
            r#"{"cores": ["0"], "gpus": [{"uuid": "GPU-ab12", "pci": "04:00.0"}, {"uuid": "GPU-ab1"},
                {"pci": "05:00.0", "part": {"tile": 0}}, {"pci": "05:00.0", "part": {"tile": 1}}]}"#,
        )
        .unwrap();
        let found =
            |name: &str| node.find_gpu(name).map(|gpu| gpu.0).map_err(|error| error.to_string());
        assert_eq!(found("GPU-AB12"), Ok(0));
        assert_eq!(found("GPU-ab1"), Ok(1));
        assert_eq!(found("00000000:04:00.0"), Ok(0));
        assert_eq!(found(&node.gpu_identity(NodeIndex(3))), Ok(3));
        assert!(found("GPU-a").unwrap_err().contains("any of GPUs 0-1"));
        assert!(found("05:00.0").unwrap_err().contains("any of GPUs 2-3"));
        assert!(found("").unwrap_err().contains("no GPU"));
    }
}
