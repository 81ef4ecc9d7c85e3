//! A job's hosts and their slots, as host files and variables list them.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use steprun_plan::message::Refusal;

use super::Context;
use super::grant::Fact;
use crate::brackets::without_domain;

const MPI_RANKS: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PALS_RANKID", "PMI_RANK", "PMI_ID"];

pub struct HostSlots {
    pub nodes: Fact<usize>,
    pub slots_here: Fact<usize>,
}

impl HostSlots {
    /// Refuses on a host that has no slot.
    pub fn among<'a>(
        context: Context,
        slots: impl IntoIterator<Item = (&'a str, usize)>,
        source: &str,
    ) -> Result<Self, Refusal> {
        let is_here = this_host(context);
        let (mut hosts, mut here) = (BTreeSet::new(), 0);
        for (host, count) in slots {
            hosts.insert(host);
            here += if is_here(host) { count } else { 0 };
        }
        if here == 0 {
            let listed = hosts.into_iter().collect::<Vec<_>>().join(",");
            return Err(not_a_node_of_the_job(&context.kernel.host, source, &listed)
                .remedy("run steprun on one of the job's nodes"));
        }
        Ok(Self { nodes: Fact::new(hosts.len(), source), slots_here: Fact::new(here, source) })
    }

    /// From the file that a variable names, with a line for each slot.
    pub fn in_node_file(context: Context, variable: &str) -> Result<Option<Self>> {
        let Some(file) = host_file(context, variable)? else { return Ok(None) };
        let slots = file.value.split_whitespace().map(|host| (host, 1));
        Ok(Some(Self::among(context, slots, &file.source)?))
    }
}

/// The text of the file that `variable` names. It may be on the job's first node alone, from where
/// an MPI launcher copies the variable to the others.
pub fn host_file(
    Context { variables, .. }: Context,
    variable: &str,
) -> Result<Option<Fact<String>>> {
    let is_a_rank = || MPI_RANKS.iter().any(|name| variables.has(name));
    match variables.get(variable) {
        Some(path) if is_a_rank() && !Path::new(&path).exists() => Ok(None),
        _ => variables.file(variable),
    }
}

/// Managers list a host with or without its domain, or by its interconnect's name: `gpu7-ib`.
/// In a container, only `HOSTNAME` may still have the name that the manager knows.
pub fn this_host(context: Context) -> impl Fn(&str) -> bool {
    let names = [Some(context.kernel.host.clone()), context.variables.get("HOSTNAME")];
    move |listed| {
        let listed = without_domain(listed);
        let plain = listed.trim_end_matches(|c: char| c.is_ascii_digit()).strip_suffix("-ib");
        let mut ours = names.iter().flatten().map(|name| without_domain(name));
        ours.any(|name| name.eq_ignore_ascii_case(listed) || Some(name) == plain)
    }
}

pub fn not_a_node_of_the_job(host: &str, source: &str, listed: &str) -> Refusal {
    let listed = if listed.is_empty() { "no host" } else { listed };
    Refusal::bad_job(format!(
        "this host, {host}, is not one of the job's nodes: {source} has {listed}"
    ))
}
