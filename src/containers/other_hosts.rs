//! Refuses a container that a daemon on another host would start, since that host has none of the
//! task's GPUs and CPUs.

use std::ffi::OsString;
use std::net::IpAddr;

use steprun_plan::message::Refusal;

use super::command_line::CommandLine;
use super::engine::{Client, Engine};

/// The options of `docker` and `podman` that give the daemon's address.
const ADDRESS_OPTIONS: &[&str] = &["-H", "--host", "--url"];
/// The options of `docker` and `podman` that choose a daemon by a name, which only the client can
/// turn into an address.
const NAME_OPTIONS: &[&str] = &["-c", "--connection", "--context"];

/// Refuses if the options or variables of `docker` or `podman` give the address of a daemon on
/// another host. Does not contact the daemon.
pub fn check_address(
    line: &CommandLine,
    variables: &[(OsString, OsString)],
) -> Result<(), Refusal> {
    let variable =
        if line.program().ends_with("docker") { "DOCKER_HOST" } else { "CONTAINER_HOST" };
    let address = match line.client_option(ADDRESS_OPTIONS) {
        Some(flag) => flag.text(),
        None if line.client_option(NAME_OPTIONS).is_some() => return Ok(()),
        None => match variables.iter().find(|(name, _)| name == variable) {
            Some((_, value)) => value.to_string_lossy().into_owned(),
            None => return Ok(()),
        },
    };
    match host_in(&address) {
        Some(host) if !is_this_host(host) => Err(refusal(line, host)),
        _ => Ok(()),
    }
}

/// Refuses if a container daemon that was chosen by name reports another host's name. The default
/// daemon is not checked, because its host name also differs when steprun itself runs in a
/// container.
pub fn check_reported_host(
    line: &CommandLine,
    client: &Client,
    engine: &Engine,
) -> Result<(), Refusal> {
    let is_chosen_by_name = engine.has_named_context
        || line.client_option(NAME_OPTIONS).is_some()
        || client.variables.iter().any(|(name, _)| name == "CONTAINER_CONNECTION");
    match &engine.host {
        Some(host) if is_chosen_by_name && !is_this_host(host) => Err(refusal(line, host)),
        _ => Ok(()),
    }
}

/// Returns the host of `ssh://user@host:22/path`, `tcp://[::1]:2375` or `host:2375`, and `None` for a
/// local socket.
fn host_in(address: &str) -> Option<&str> {
    let (scheme, rest) = address.split_once("://").unwrap_or(("tcp", address));
    if !["ssh", "tcp"].contains(&scheme) {
        return None;
    }
    let host_and_port = rest.split('/').next()?.rsplit('@').next()?;
    let host = match host_and_port.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next()?,
        None => host_and_port.split(':').next()?,
    };
    (!host.is_empty()).then_some(host)
}

fn is_this_host(host: &str) -> bool {
    if let Ok(address) = host.parse::<IpAddr>() {
        return address.is_loopback() || address.is_unspecified();
    }
    let own_name = nix::unistd::gethostname().unwrap_or_default();
    host == "localhost" || host.split('.').next() == own_name.to_string_lossy().split('.').next()
}

fn refusal(line: &CommandLine, host: &str) -> Refusal {
    let program = line.program();
    Refusal::bad_flag(format!("{program} would start the container on another host, {host}"))
        .detail("the step's GPUs and CPUs are this node's")
        .remedy(
            "run steprun on that host; if it is this one, name the daemon's socket or localhost",
        )
}
