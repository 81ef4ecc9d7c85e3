//! A job's hosts and the slots on each, as the host files and variables of PBS, Torque, LSF and
//! Grid Engine list them.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use steprun_plan::message::Refusal;

use super::Context;
use crate::fact::Fact;
use crate::host_list::without_domain;

/// The variables in which MPI launchers give each process its rank.
const MPI_RANKS: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PALS_RANKID", "PMI_RANK", "PMI_ID"];

/// How many hosts a job has, and how many of the job's slots are on this host.
pub struct HostSlots {
    pub nodes: Fact<usize>,
    pub slots_here: Fact<usize>,
}

impl HostSlots {
    /// Adds up pairs of a host name and a number of slots. Refuses if this host has no slot.
    pub fn among<'a>(
        context: Context,
        slots: impl IntoIterator<Item = (&'a str, usize)>,
        source: &str,
    ) -> Result<Self, Refusal> {
        let this_host = ThisHost::new(context);
        let mut hosts = BTreeSet::new();
        let mut here = 0;
        for (host, count) in slots {
            hosts.insert(host);
            if this_host.is(host) {
                here += count;
            }
        }
        if here == 0 {
            let listed = hosts.into_iter().collect::<Vec<_>>().join(",");
            return Err(not_a_node_of_the_job(&context.kernel.host, source, &listed)
                .remedy("run steprun on one of the job's nodes"));
        }
        Ok(Self { nodes: Fact::new(hosts.len(), source), slots_here: Fact::new(here, source) })
    }

    /// Reads the file that `variable` names, which has a host name for each of the job's slots.
    pub fn in_node_file(context: Context, variable: &str) -> Result<Option<Self>> {
        let Some(file) = host_file(context, variable)? else { return Ok(None) };
        let slots = file.value.split_whitespace().map(|host| (host, 1));
        Ok(Some(Self::among(context, slots, &file.source)?))
    }
}

/// Returns the text of the host file that `variable` names. For an MPI rank a missing file is no
/// error: the file may exist only on the job's first node, and the MPI launcher copies the variable
/// to the other nodes.
pub fn host_file(
    Context { variables, .. }: Context,
    variable: &str,
) -> Result<Option<Fact<String>>> {
    let is_a_rank = MPI_RANKS.iter().any(|name| variables.has(name));
    match variables.get(variable) {
        Some(path) if is_a_rank && !Path::new(&path).exists() => Ok(None),
        _ => variables.file(variable),
    }
}

/// The names under which a manager may know this host, without their domains.
pub struct ThisHost(Vec<String>);

impl ThisHost {
    pub fn new(context: Context) -> Self {
        // In a container, only `HOSTNAME` may still have the name that the manager knows.
        let names = [Some(context.kernel.host.clone()), context.variables.get("HOSTNAME")];
        Self(names.iter().flatten().map(|name| without_domain(name).to_owned()).collect())
    }

    /// Whether a name in a manager's list means this host. Resource managers list a host with or
    /// without its domain, or by the name of its InfiniBand interface, as in `gpu7-ib0`.
    pub fn is(&self, listed: &str) -> bool {
        let listed = without_domain(listed);
        let without_interface =
            listed.trim_end_matches(|c: char| c.is_ascii_digit()).strip_suffix("-ib");
        self.0.iter().any(|name| {
            name.eq_ignore_ascii_case(listed) || Some(name.as_str()) == without_interface
        })
    }
}

pub fn not_a_node_of_the_job(host: &str, source: &str, listed: &str) -> Refusal {
    let listed = if listed.is_empty() { "no host" } else { listed };
    Refusal::bad_job(format!(
        "this host, {host}, is not one of the job's nodes: {source} has {listed}"
    ))
}
