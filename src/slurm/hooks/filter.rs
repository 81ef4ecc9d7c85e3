//! Keeps a task of plain `srun` from opening GPUs that are not its step's.
//!
//! Without `ConstrainDevices`, Slurm leaves every GPU of the node open to every task. The plugin then
//! has each task ask `steprun-helper` for a device filter, with the requests that are written here.

use anyhow::{Result, bail, ensure};
use steprun_cgroup::{CgroupSpec, Wanted};
use steprun_discover::job::numbered_gpus;
use steprun_discover::machine::Machine;
use steprun_discover::refusal::OrRefuse;
use steprun_discover::slurm_conf;
use steprun_helper::protocol::{self, Request};
use steprun_plan::message::{Refusal, RefusalKind};
use steprun_plan::node::visibility::{HIP, SELECTORS};

use super::direct;
use crate::config::Config;
use crate::multinode::outer::variable;
use crate::step::confine;

/// Whether Slurm hands out GPUs, but leaves open those that it has not given to a step.
///
/// On a cluster where Slurm hands out no GPUs at all, every step is meant to have the use of them.
pub fn slurm_leaves_gpus_open() -> bool {
    slurm_conf::hands_out_gpus() && !slurm_conf::constrains_devices()
}

/// Directs the Slurm plugin to put this task behind a device filter. `step_gpus` has Slurm's
/// numbers for the GPUs that the step has on this node.
pub fn direct_filter(step_gpus: &[usize]) -> Result<()> {
    let config = Config::load(None, false)?;
    let outcome = direct_requests(&config, step_gpus);
    if !config.confine.required {
        return outcome;
    }
    let Err(reason) = outcome.or_refuse(RefusalKind::Unconfined) else { return Ok(()) };
    let cause = format!("confine.required is set, and {}", reason.cause);
    bail!(Refusal { kind: RefusalKind::Unconfined, cause, ..reason })
}

fn direct_requests(config: &Config, step_gpus: &[usize]) -> Result<()> {
    // A missing `steprun-helper` is a fault only if the site's config shows that the site expects
    // that daemon to run.
    let socket = config.helper.0.as_ref();
    let names_a_socket = socket.is_some() && config.origin("confine.helper").is_some();
    let socket = socket.filter(|socket| socket.exists());
    if socket.is_none() && !names_a_socket && !config.confine.required {
        return Ok(());
    }

    // No device filter is needed if the task can open no more GPUs than its step has.
    let node = Machine::discover_quickly(config.gpus.as_deref())?;
    if node.openable_gpus().len() <= step_gpus.len() {
        return Ok(());
    }
    let Some(socket) = socket else { bail!("no helper is there to deny the step other GPUs") };

    // Slurm's GPU numbers can be matched to device files only among whole GPUs of one vendor.
    let are_alike =
        node.gpus.iter().all(|gpu| gpu.part.is_none() && gpu.vendor == node.gpus[0].vendor);
    ensure!(
        are_alike || step_gpus.is_empty(),
        "the other GPUs stay open, as they are partitioned or of several vendors; \
         set ConstrainDevices=yes in cgroup.conf"
    );

    let denied = confine::denied(&node, &numbered_gpus(&node, step_gpus)?);
    let wanted = Wanted { cpus: false, devices: true, memory: false, caller_stays: false };
    let requests = [
        protocol::encode(&Request::Probe { wanted, devices: denied.clone() })?,
        protocol::encode(&Request::Create(CgroupSpec { denied, ..CgroupSpec::default() }))?,
        protocol::encode(&Request::Enter(0))?,
    ];
    direct("helper", socket.display());
    for request in requests {
        direct("request", request);
    }
    if config.confine.required {
        direct("require-helper", "");
    }
    Ok(())
}

/// Gives the Slurm plugin the values that `CUDA_VISIBLE_DEVICES` and its like must have behind a
/// task's device filter, where a GPU runtime numbers only the GPUs that it can open.
///
/// `changed` has the variables that this hook has already given new values.
pub fn direct_renumbering(step_gpus: &[usize], changed: &[(&str, String)]) {
    for name in SELECTORS {
        // `HIP_VISIBLE_DEVICES` counts among the GPUs of `ROCR_VISIBLE_DEVICES`, and Slurm never sets it.
        if name == HIP {
            continue;
        }
        let list = match changed.iter().find(|(other, _)| *other == name) {
            Some((_, list)) => Some(list.clone()),
            None => variable(name),
        };
        if let Some(list) = list
            && let Some(renumbered) = renumbered(&list, step_gpus)
        {
            direct("filtered-variable", format_args!("{name}={renumbered}"));
        }
    }
}

/// Replaces each of Slurm's GPU numbers in `list` with that GPU's position among the step's GPUs.
/// Returns `None` if the list has anything else, such as UUIDs, which need no change.
fn renumbered(list: &str, step_gpus: &[usize]) -> Option<String> {
    let mut positions = Vec::new();
    for entry in list.split(',') {
        let number: usize = entry.parse().ok()?;
        if !step_gpus.contains(&number) {
            return None;
        }
        positions.push(step_gpus.iter().filter(|&&other| other < number).count().to_string());
    }
    Some(positions.join(","))
}
