//! Slurm's GPU numbers on a node with MIG instances, where they are not node indices.

use anyhow::{Context as _, Result};
use steprun_plan::message::Refusal;
use steprun_plan::node::visibility::SELECTORS;

use crate::job::Context;
use crate::job::grant::{Fact, Grant};

const CUDA: &str = "CUDA_VISIBLE_DEVICES";

/// Slurm counts the whole cards first, in PCI order. The instances come after them in no order
/// that we know, but it gives their UUIDs too.
pub fn give_gpus(grant: &mut Grant, context: Context, ids: Fact<Vec<usize>>) -> Result<()> {
    let Context { node, kernel, variables } = context;
    let list = variables.get(CUDA).unwrap_or_default();
    let names: Vec<&str> = list.split(',').collect();
    if names.iter().all(|name| name.starts_with("MIG-")) {
        return grant.give_named_gpus(context, Fact::new(list, CUDA));
    }
    let cards: Vec<_> = node.gpu_indices().filter(|&gpu| !node[gpu].is_mig()).collect();
    let is_slurms = |(place, (name, id)): (usize, (&&str, &usize))| match name.parse::<usize>() {
        Ok(number) => number == place || number == *id,
        Err(_) if name.starts_with("MIG-") => true,
        // With `Flags=env_uuid`, a whole card goes by its UUID too.
        Err(_) => node.find_gpu(name).is_ok_and(|card| cards.get(*id) == Some(&card)),
    };
    let names = Some(&names).filter(|names| {
        names.len() == ids.value.len() && names.iter().zip(&ids.value).enumerate().all(is_slurms)
    });
    if names.is_some() {
        let is_copy = |name: &&str| variables.get(name).as_ref() == Some(&list);
        grant.spent_variables.extend(SELECTORS.into_iter().filter(is_copy));
    }

    let read = |(place, id): (usize, &usize)| match (names.map(|it| it[place]), cards.get(*id)) {
        (Some(name), _) if name.starts_with("MIG-") => node.find_gpu(name).context(CUDA),
        (_, Some(&card)) => Ok(card),
        (_, None) => Err(Refusal::bad_job(format!(
            "{} gives GPU {id}, a MIG instance, but {CUDA} does not say which",
            ids.source
        ))
        .remedy(format!("keep {CUDA} as Slurm set it"))
        .into()),
    };
    let gpus = if kernel.gpus.len() == ids.value.len() {
        let mut open = kernel.gpus.clone();
        open.sort_by_key(|&gpu| node[gpu].is_mig());
        open
    } else {
        ids.value.iter().enumerate().map(read).collect::<Result<_>>()?
    };
    grant.gpus = Some(Fact::new(gpus, ids.source));
    Ok(())
}
