//! The parsing that is needed when a resource manager runs steprun as root for a user. The root
//! process runs these functions in a child that has become the user `nobody`, and reads back their
//! results.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use steprun_helper::call::{Configs, ManagerFlags, UserSetup};

use super::spelling;
use crate::config::Config;
use crate::exec::launcher;
use crate::step::facts::read_allocation;

/// When a resource manager runs steprun as root, the process that stays root kills a step that
/// outlasts `--time`. That process waits this much longer, so that the step's own steprun process
/// has the first chance to end the step.
const LAUNCHERS_HEAD_START: Duration = Duration::from_secs(1);

/// For a steprun that a resource manager runs as root: returns the flags that the root process acts
/// on, or `None` if the command line is wrong or has no `--allocation`.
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

/// Returns what steprun, while still root, must set up for the user that the allocation file names,
/// or `None` if the file names no user.
pub fn parse_files(allocation: &[u8], configs: &Configs) -> Result<Option<UserSetup>> {
    let (_, user) = read_allocation(Some(Path::new("")), Some(allocation))?;
    // A fault in a config file is reported later, when steprun loads the same files as the user.
    let Config { state_dir, cgroup_parent, .. } =
        Config::load_from_root(configs).unwrap_or_default();
    Ok(user.map(|user| UserSetup { user: user.identity, state_dir, cgroup_parent }))
}
