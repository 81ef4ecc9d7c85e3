//! Where rank 0 of a PyTorch program listens: an address and a port that every node arrives at.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::sys::socket::sockopt::ReuseAddr;
use nix::sys::socket::{
    AddressFamily, SockFlag, SockType, SockaddrIn, UnixAddr, bind, getsockname, setsockopt, socket,
};
use steprun_ledger::stable_hash;
use steprun_plan::message::Refusal;

use super::barrier::host_name;
use super::{NodeBarrier, Outer, SRUN, unusable, variable};

/// Below the kernel's own range and torchrun's 29400 and 29500.
const DERIVED_PORTS: Range<u64> = 15_000..29_000;

pub struct Master {
    pub address: String,
    pub port: u16,
    /// Keeps other steps off the port while this value lives.
    _reservation: Vec<OwnedFd>,
}

impl Master {
    /// For a step on one node: any free port.
    pub fn on_this_node() -> Result<Self> {
        Self::reserve(Ipv4Addr::LOCALHOST.to_string(), 0)
    }

    /// Whether the user has named both, so that the copies need not meet.
    pub fn is_given() -> bool {
        variable("MASTER_ADDR").is_some() && variable("MASTER_PORT").is_some()
    }

    /// Rank 0 takes a free port, and tells the others.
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

    /// With no way to talk, each copy works out the same answer from the launcher's variables.
    pub fn derived(outer: &Outer) -> Result<Self> {
        let unknown = |name: &str, example: &str| {
            let launcher = outer.launcher.name;
            Refusal::bad_launcher(format!("--mpi=torch cannot learn {name} from {launcher}"))
                .remedy(format!("have {launcher} export {name} to every node, as {example}"))
        };
        let address = (variable("MASTER_ADDR").or_else(|| first_host(outer)))
            .ok_or_else(|| unknown("MASTER_ADDR", "the name of rank 0's host"))?;
        let port = (given_port()?.or_else(|| outer.identity().map(|parts| port_for(&parts))))
            .ok_or_else(|| unknown("MASTER_PORT", "a port that is free on rank 0's host"))?;
        if outer.rank == 0 {
            return Self::reserve(address, port);
        }
        Ok(Self { address, port, _reservation: Vec::new() })
    }

    /// Binds the port and never listens. The kernel then gives it to nobody who asks for a free
    /// one, while a server with `SO_REUSEADDR`, as PyTorch's and JAX's are, can still take it.
    fn reserve(address: String, port: u16) -> Result<Self> {
        let reserved = || -> nix::Result<_> {
            let holder =
                socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
            setsockopt(&holder, ReuseAddr, &true)?;
            bind(holder.as_raw_fd(), &SockaddrIn::new(0, 0, 0, 0, port))?;
            let port = getsockname::<SockaddrIn>(holder.as_raw_fd())?.port();
            Ok((port, vec![holder, claim(&format!("port {port}"))?]))
        };
        let (port, _reservation) = reserved().map_err(|error| {
            Refusal::bad_launcher(format!(
                "cannot have port {port} for MASTER_PORT: {}",
                error.desc()
            ))
            .remedy("export another MASTER_PORT; if you set this one, unset it instead")
        })?;
        Ok(Self { address, port, _reservation })
    }
}

/// Takes a name that only one process on this node can have, until the descriptor closes.
pub fn claim(name: &str) -> nix::Result<OwnedFd> {
    let holder = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    let address = UnixAddr::new_abstract(format!("steprun/{:x}", stable_hash(name)).as_bytes())?;
    bind(holder.as_raw_fd(), &address).map(|()| holder)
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
    variable("SLURM_STEP_NODELIST").filter(|_| outer.launcher.name == SRUN).map(|it| first_of(&it))
}

/// The first name in a host list such as `r[1-2]n[03-04,7],x`.
fn first_of(list: &str) -> String {
    let mut name = String::new();
    let mut rest = list;
    while let Some((prefix, bracket)) = rest.split_once('[').filter(|(it, _)| !it.contains(',')) {
        let (ranges, after) = bracket.split_once(']').unwrap_or((bracket, ""));
        name.extend([prefix, ranges.split([',', '-']).next().unwrap_or_default()]);
        rest = after;
    }
    name + rest.split(',').next().unwrap_or_default()
}

/// A last part that is a number is added as it is, so that a job's steps never share a port.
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
    fn the_first_host_keeps_its_padding_and_its_suffix() {
        for (list, first) in [
            ("a", "a"),
            ("a-1,b[1-2]", "a-1"),
            ("gpu-[007-012,020],b", "gpu-007"),
            ("r[1,3]n[04-05].ib,x[1-2]", "r1n04.ib"),
        ] {
            assert_eq!(first_of(list), first);
        }
    }

    #[test]
    fn the_steps_of_a_job_have_different_ports() {
        let port = |step: u32| port_for(&["4711".into(), step.to_string()]);
        assert_eq!((0..14_000).map(port).collect::<BTreeSet<_>>().len(), 14_000);
    }
}
