//! The parsing that root needs in a resource manager's call. Root does not parse anything itself: it
//! runs these functions in a child that has become the user `nobody`, and reads back their results.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use steprun_helper::call::{Configs, ManagerFlags, UserSetup};

use super::spelling;
use crate::config::Config;
use crate::exec::launcher;
use crate::step::facts::read_allocation;

/// How much longer than the launcher root waits, before root kills a step that is out of time.
const LAUNCHERS_HEAD_START: Duration = Duration::from_secs(1);

/// Returns the flags that root acts on, or `None` if the command line is wrong or has no `--allocation`.
pub fn parse_flags() -> Option<ManagerFlags> {
    let spec = spelling::parse_spec(&Vec::from_iter(std::env::args_os())).ok()?;
    let inputs = &spec.inputs;
    let policy = spec.ending().policy();
    let configs = Config::files(inputs.config.as_deref(), inputs.topology.is_some());
    let overtime = launcher::overdue_after(policy) + LAUNCHERS_HEAD_START;
    Some(ManagerFlags {
        allocation: inputs.allocation.clone()?.into(),
        configs: configs.into_iter().map(OsString::from).collect(),
        status_fd: inputs.status_fd,
        kill_after: policy.time_limit.map(|limit| limit + overtime),
    })
}

/// Returns what root must set up for the allocation's user, or `None` if the allocation names no user.
pub fn parse_files(allocation: &[u8], configs: &Configs) -> Result<Option<UserSetup>> {
    let (_, user) = read_allocation(Some(Path::new("")), Some(allocation))?;
    // A fault in a config file is reported later, when the launcher loads the same files.
    let Config { state_dir, cgroup_parent, .. } =
        Config::load_from_root(configs).unwrap_or_default();
    Ok(user.map(|user| UserSetup { user: user.identity, state_dir, cgroup_parent }))
}
