//! What root needs to know of a manager's call. It has these run in a child that is not root.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use steprun_helper::call::{Configs, Line, Order};

use super::spelling;
use crate::config::Config;
use crate::exec::supervise::keeper;
use crate::step::facts::read_allocation;

/// `None` if it has no `--allocation`, or is wrong.
pub fn parse_line() -> Option<Line> {
    let options = spelling::options(&Vec::from_iter(std::env::args_os())).ok()?;
    let (inputs, policy) = (&options.inputs, options.ending().policy());
    let configs = Config::files(inputs.config.as_deref(), inputs.topology.is_some());
    // The launcher has a second to act first.
    let kill_after = |limit| limit + keeper::overdue_after(policy) + Duration::from_secs(1);
    Some(Line {
        allocation: inputs.allocation.clone()?.into(),
        configs: configs.into_iter().map(OsString::from).collect(),
        status_fd: inputs.status_fd,
        kill_after: policy.time_limit.map(kill_after),
    })
}

/// `None` if the allocation names no user.
pub fn parse_files(allocation: &[u8], configs: &Configs) -> Result<Option<Order>> {
    let (_, user) = read_allocation(Some(Path::new("")), Some(allocation))?;
    // If a config is wrong, the launcher says so.
    let Config { state_dir, cgroup_parent, .. } =
        Config::load_from_root(configs).unwrap_or_default();
    Ok(user.map(|user| Order { user: user.identity, state_dir, cgroup_parent }))
}
