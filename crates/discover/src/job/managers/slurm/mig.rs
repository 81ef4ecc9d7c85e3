//! Reads Slurm's GPU numbers on a node with MIG instances, where those numbers are not the node's
//! GPU indices.
//!
//! Slurm numbers the whole cards first, in PCI order. The MIG instances follow in an order that
//! Slurm does not document, so an instance is recognised by its UUID in `CUDA_VISIBLE_DEVICES`.

use anyhow::{Context as _, Result, bail};
use steprun_plan::message::Refusal;
use steprun_plan::node::NodeIndex;
use steprun_plan::node::visibility::{CUDA, SELECTORS};

use crate::fact::Fact;
use crate::job::Context;
use crate::job::grant::Grant;
use crate::machine::Machine;

/// Gives the job the GPUs and MIG instances that Slurm means by the numbers `ids`.
pub fn give_gpus(grant: &mut Grant, context: Context, ids: Fact<Vec<usize>>) -> Result<()> {
    let Context { node, kernel, variables } = context;
    let list = variables.get(CUDA).unwrap_or_default();
    let names: Vec<&str> = list.split(',').collect();
    if names.iter().all(|name| name.starts_with("MIG-")) {
        return grant.give_named_gpus(context, Fact::new(list, CUDA));
    }
    let cards: Vec<_> = node.gpu_indices().filter(|&gpu| !node[gpu].is_mig()).collect();
    let is_list_from_slurm = could_slurm_have_written(&names, &ids.value, node, &cards);
    if is_list_from_slurm {
        let copies =
            SELECTORS.into_iter().filter(|name| variables.get(name).as_ref() == Some(&list));
        grant.ignored_variables.extend(copies);
    }

    let mut gpus = Vec::new();
    if kernel.gpus.len() == ids.value.len() {
        // This process can open just as many GPUs as Slurm granted, so a device filter is in force
        // and the GPUs that can be opened are the job's.
        gpus.clone_from(&kernel.gpus);
        gpus.sort_by_key(|&gpu| node[gpu].is_mig());
    } else {
        for (position, &id) in ids.value.iter().enumerate() {
            if is_list_from_slurm && names[position].starts_with("MIG-") {
                gpus.push(node.find_gpu(names[position]).context(CUDA)?);
            } else if let Some(&card) = cards.get(id) {
                gpus.push(card);
            } else {
                let cause = format!(
                    "{} gives GPU {id}, a MIG instance, but {CUDA} does not say which",
                    ids.source
                );
                bail!(Refusal::bad_job(cause).remedy(format!("keep {CUDA} as Slurm set it")));
            }
        }
    }
    grant.gpus = Some(Fact::new(gpus, ids.source));
    Ok(())
}

/// Whether the entries of `CUDA_VISIBLE_DEVICES` are what Slurm would write for its GPU numbers
/// `ids`. `cards` are the node's whole cards, in PCI order.
fn could_slurm_have_written(
    names: &[&str],
    ids: &[usize],
    node: &Machine,
    cards: &[NodeIndex],
) -> bool {
    names.len() == ids.len()
        && names.iter().zip(ids).enumerate().all(|(position, (name, &id))| {
            match name.parse::<usize>() {
                Ok(number) => number == position || number == id,
                Err(_) if name.starts_with("MIG-") => true,
                // With `Flags=env_uuid` in gres.conf, Slurm names a whole card by its UUID too.
                Err(_) => node.find_gpu(name).is_ok_and(|card| cards.get(id) == Some(&card)),
            }
        })
}
