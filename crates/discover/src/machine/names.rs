//! Finds GPUs by the names that people and managers give them: UUIDs and PCI addresses.

use anyhow::{Result, bail};
use steprun_plan::message::Refusal;
use steprun_plan::node::{NodeIndex, named_gpus, pci_address};

use super::Machine;

impl Machine {
    /// Returns the GPU that has this UUID or PCI address. The start of a UUID is enough if it fits
    /// only one GPU.
    pub fn find_gpu(&self, name: &str) -> Result<NodeIndex> {
        match self.gpus_named(name)?[..] {
            [gpu] => Ok(gpu),
            [] => bail!(
                Refusal::bad_job(format!("this node has no GPU \"{name}\""))
                    .remedy("`stepctl node --json` lists each GPU's UUID and PCI address")
            ),
            ref several => bail!(
                Refusal::bad_job(format!("\"{name}\" could be any of {}", named_gpus(several)))
                    .remedy("name one by its whole UUID or its index")
            ),
        }
    }

    /// Returns every GPU that `name` could mean. The address or UUID of a card means all the card's
    /// MIG instances, tiles or partitions.
    pub(super) fn gpus_named(&self, name: &str) -> Result<Vec<NodeIndex>, Refusal> {
        let name = name.trim().to_ascii_lowercase();
        let (card, part) = name.split_once('/').unwrap_or((&name, ""));
        if let Some(card) = pci_address(card) {
            let mut gpus = Vec::new();
            for index in self.gpu_indices() {
                let gpu = &self[index];
                let is_that_part =
                    part.is_empty() || gpu.part.is_some_and(|its| its.to_string() == part);
                if gpu.pci.as_ref() == Some(&card) && is_that_part {
                    gpus.push(index);
                }
            }
            return Ok(gpus);
        }
        let mut uuids = Vec::new();
        for index in self.gpu_indices() {
            let known = self.uuids_of(&self[index])?;
            uuids.extend(known.into_iter().map(|uuid| (index, uuid.to_ascii_lowercase())));
        }
        let is_whole = uuids.iter().any(|(_, uuid)| *uuid == name);
        uuids.retain(|(_, uuid)| *uuid == name || !is_whole && abbreviates(card, part, uuid));
        uuids.dedup_by_key(|(index, _)| *index);
        Ok(uuids.into_iter().map(|(index, _)| index).collect())
    }
}

/// Whether `card` and `part` are a short form of `uuid`. In a MIG name of the form
/// `MIG-GPU-UUID/GI/CI`, the card's UUID may be cut short but the part `GI/CI` may not.
fn abbreviates(card: &str, part: &str, uuid: &str) -> bool {
    let part_in_uuid = uuid.split_once('/').map_or("", |(_, part)| part);
    !card.is_empty() && uuid.starts_with(card) && (part.is_empty() || part == part_in_uuid)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(node: &Machine, name: &str) -> Result<usize, String> {
        node.find_gpu(name).map(|gpu| gpu.0).map_err(|error| error.to_string())
    }

    #[test]
    fn a_gpu_is_found_by_a_name_that_fits_it_alone() {
        let node = Machine::parse(
            r#"{"cores": ["0"], "gpus": [{"uuid": "GPU-ab12", "pci": "04:00.0"}, {"uuid": "GPU-ab1"},
                {"pci": "05:00.0", "part": {"tile": 0}}, {"pci": "05:00.0", "part": {"tile": 1}}]}"#,
        )
        .unwrap();
        assert_eq!(found(&node, "GPU-AB12"), Ok(0));
        assert_eq!(found(&node, "GPU-ab1"), Ok(1));
        assert_eq!(found(&node, "00000000:04:00.0"), Ok(0));
        assert_eq!(found(&node, &node.gpu_identity(NodeIndex(3))), Ok(3));
        assert!(found(&node, "GPU-a").unwrap_err().contains("any of GPUs 0-1"));
        assert!(found(&node, "05:00.0").unwrap_err().contains("any of GPUs 2-3"));
        assert!(found(&node, "").unwrap_err().contains("no GPU"));
    }
}
