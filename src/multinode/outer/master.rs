//! Chooses PyTorch's `MASTER_ADDR` and `MASTER_PORT`, where rank 0 listens. Every node of the step
//! must arrive at the same two values.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::sys::socket::sockopt::ReuseAddr;
use nix::sys::socket::{
    AddressFamily, SockFlag, SockType, SockaddrIn, UnixAddr, bind, getsockname, setsockopt, socket,
};
use steprun_discover::host_list;
use steprun_ledger::stable_hash;
use steprun_plan::message::Refusal;

use super::barrier::host_name;
use super::{NodeBarrier, Outer, SRUN, unusable, variable};

/// The ports that a port derived from a job's id can be. They lie below the kernel's ephemeral
/// ports, and below the ports 29400 and 29500 that `torchrun` uses.
const DERIVED_PORTS: Range<u64> = 15_000..29_000;

/// The address and port on which rank 0 of a PyTorch program will listen.
pub struct Master {
    pub address: String,
    pub port: u16,
    /// Sockets that keep other steps from taking the port for PyTorch's rank 0 while this value
    /// lives.
    _reservation: Vec<OwnedFd>,
}

impl Master {
    /// Takes any free port on the loopback address, for a step of one node.
    pub fn on_this_node() -> Result<Self> {
        Self::reserve(Ipv4Addr::LOCALHOST.to_string(), 0)
    }

    /// Whether the user has set both `MASTER_ADDR` and `MASTER_PORT`, so that the nodes need not
    /// agree on them.
    pub fn is_given() -> bool {
        variable("MASTER_ADDR").is_some() && variable("MASTER_PORT").is_some()
    }

    /// Has rank 0 take a free port, and tell the step's other steprun processes through `barrier`.
    pub fn agreed(outer: &Outer, barrier: &mut NodeBarrier) -> Result<Self> {
        if outer.rank == 0 {
            let address = variable("MASTER_ADDR").unwrap_or_else(|| own_address(outer));
            let master = Self::reserve(address, given_port()?.unwrap_or(0))?;
            barrier.agree(Some(&format!("{}:{}", master.address, master.port)))?;
            return Ok(master);
        }
        let word = barrier.agree(None)?.unwrap_or_default();
        let (address, port) =
            word.rsplit_once(':').context("rank 0 was not run with --mpi=torch")?;
        Ok(Self { address: address.into(), port: port.parse()?, _reservation: Vec::new() })
    }

    /// Works PyTorch's master address and port out from the variables of `mpirun` or the like, for
    /// steprun processes that have no way to talk to each other. Each gets the same answer.
    pub fn derived(outer: &Outer) -> Result<Self> {
        let address = variable("MASTER_ADDR")
            .or_else(|| first_host(outer))
            .ok_or_else(|| cannot_learn(outer, "MASTER_ADDR", "the name of rank 0's host"))?;
        let port =
            given_port()?.or_else(|| outer.identity().map(|parts| port_for(&parts))).ok_or_else(
                || cannot_learn(outer, "MASTER_PORT", "a port that is free on rank 0's host"),
            )?;
        if outer.rank == 0 {
            return Self::reserve(address, port);
        }
        Ok(Self { address, port, _reservation: Vec::new() })
    }

    /// Reserves `port` for rank 0, or any free port if `port` is 0.
    fn reserve(address: String, port: u16) -> Result<Self> {
        let (port, _reservation) = bind_without_listening(port).map_err(|error| {
            Refusal::bad_launcher(format!(
                "cannot have port {port} for MASTER_PORT: {}",
                error.desc()
            ))
            .remedy("export another MASTER_PORT; if you set this one, unset it instead")
        })?;
        Ok(Self { address, port, _reservation })
    }
}

/// Binds a TCP port and never listens on it. The kernel then gives the port to nobody who asks for
/// a free port, while a server with `SO_REUSEADDR`, such as PyTorch's or JAX's, can still take it.
/// Returns the port and the sockets that keep it reserved.
fn bind_without_listening(port: u16) -> nix::Result<(u16, Vec<OwnedFd>)> {
    let holder = socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    setsockopt(&holder, ReuseAddr, &true)?;
    bind(holder.as_raw_fd(), &SockaddrIn::new(0, 0, 0, 0, port))?;
    let port = getsockname::<SockaddrIn>(holder.as_raw_fd())?.port();
    Ok((port, vec![holder, claim(&format!("port {port}"))?]))
}

fn cannot_learn(outer: &Outer, name: &str, example: &str) -> Refusal {
    let launcher = outer.launcher.name;
    Refusal::bad_launcher(format!("--mpi=torch cannot learn {name} from {launcher}"))
        .remedy(format!("have {launcher} export {name} to every node, as {example}"))
}

/// Takes a name that only one process on this node can have at a time, by binding an abstract
/// socket. The name is free again once the returned descriptor is closed.
pub fn claim(name: &str) -> nix::Result<OwnedFd> {
    let holder = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    let address = UnixAddr::new_abstract(format!("steprun/{:x}", stable_hash(name)).as_bytes())?;
    bind(holder.as_raw_fd(), &address)?;
    Ok(holder)
}

fn given_port() -> Result<Option<u16>, Refusal> {
    let Some(text) = variable("MASTER_PORT") else { return Ok(None) };
    let port = text.parse().ok().filter(|&port| port != 0);
    port.map(Some).ok_or_else(|| unusable("MASTER_PORT", &text, "a port from 1 to 65535"))
}

fn is_on_one_node(outer: &Outer) -> bool {
    outer.size.is_some() && outer.size == outer.local_size
}

fn own_address(outer: &Outer) -> String {
    if is_on_one_node(outer) { Ipv4Addr::LOCALHOST.to_string() } else { host_name() }
}

fn first_host(outer: &Outer) -> Option<String> {
    if is_on_one_node(outer) {
        return Some(own_address(outer));
    }
    if outer.launcher.name != SRUN {
        return None;
    }
    host_list::first(&variable("SLURM_STEP_NODELIST")?)
}

/// Derives a port from the values that identify a launch. If the last value is a number, such as
/// Slurm's step id, it is added to the hash of the others. So the steps of one job never share a
/// port.
fn port_for(identity: &[String]) -> u16 {
    let step = identity.last().and_then(|last| last.parse::<u32>().ok());
    let job = stable_hash(&identity[..identity.len() - usize::from(step.is_some())].join(" "));
    let count = DERIVED_PORTS.end - DERIVED_PORTS.start;
    (DERIVED_PORTS.start + (job % count + u64::from(step.unwrap_or(0))) % count) as u16
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_steps_of_a_job_have_different_ports() {
        let ports = (0..14_000_u32).map(|step| port_for(&["4711".into(), step.to_string()]));
        assert_eq!(ports.collect::<BTreeSet<_>>().len(), 14_000);
    }
}
