//! Without `ConstrainDevices`, Slurm leaves every GPU open. Each task then has the helper deny it
//! those that are not its step's.

use anyhow::{Result, bail, ensure};
use steprun_cgroup::{CgroupSpec, Wanted};
use steprun_discover::job::numbered_gpus;
use steprun_discover::machine::Machine;
use steprun_discover::slurm_conf;
use steprun_helper::protocol::{self, Request};
use steprun_plan::message::Refusal;
use steprun_plan::node::visibility::{HIP, SELECTORS};

use super::order;
use crate::config::Config;
use crate::multinode::outer::variable;
use crate::step::confine;

/// Whether Slurm hands out GPUs and leaves the others open. Where it hands out none, a step that
/// was given none still has the use of them all.
pub fn is_left_to_us() -> bool {
    slurm_conf::hands_out_gpus() && !slurm_conf::constrains_devices()
}

/// Orders the filter. `step_gpus` are Slurm's numbers for the step's GPUs on this node.
pub fn order_filter(step_gpus: &[usize]) -> Result<()> {
    let config = Config::load(None, false)?;
    match order_requests(&config, step_gpus) {
        Err(error) if config.confine.required => {
            bail!(Refusal::unconfined(format!("confine.required is set, and {error:#}")))
        }
        outcome => outcome,
    }
}

fn order_requests(config: &Config, step_gpus: &[usize]) -> Result<()> {
    let socket = config.helper.0.as_ref();
    let is_expected =
        config.confine.required || socket.is_some() && config.origin("confine.helper").is_some();
    let socket = socket.filter(|socket| socket.exists());
    if socket.is_none() && !is_expected {
        return Ok(());
    }
    let node = Machine::discover_quickly(config.gpus.as_deref())?;
    if node.openable_gpus().len() <= step_gpus.len() {
        return Ok(());
    }
    let Some(socket) = socket else { bail!("no helper is there to deny the step other GPUs") };
    let are_plain =
        node.gpus.iter().all(|gpu| gpu.part.is_none() && gpu.vendor == node.gpus[0].vendor);
    ensure!(
        are_plain || step_gpus.is_empty(),
        "the other GPUs stay open, as they are partitioned or of several vendors; \
         set ConstrainDevices=yes in cgroup.conf"
    );

    let denied = confine::denied(&node, &numbered_gpus(&node, step_gpus)?);
    let wanted = Wanted { cpus: false, devices: true, memory: false };
    let probe = Request::Probe { wanted, devices: denied.clone() };
    let create = Request::Create(CgroupSpec { denied, ..CgroupSpec::default() });
    let mut requests = Vec::new();
    for request in [probe, create, Request::Enter(0)] {
        requests.push(protocol::encode(&request)?);
    }
    order("helper", socket.display());
    for request in requests {
        order("request", request);
    }
    if config.confine.required {
        order("require-helper", "");
    }
    Ok(())
}

/// Orders the values that the GPU variables must have behind the filter, where a runtime numbers
/// only the GPUs that it can open. `changed` has the variables that we have already set.
pub fn order_renumbering(step_gpus: &[usize], changed: &[(&str, String)]) {
    for name in SELECTORS {
        let ours = changed.iter().find(|(other, _)| *other == name);
        let Some(list) = ours.map(|(_, list)| list.clone()).or_else(|| variable(name)) else {
            continue;
        };
        // HIP's variable counts within ROCr's, and Slurm does not set it.
        if name != HIP
            && let Some(renumbered) = renumbered(&list, step_gpus)
        {
            order("filtered-variable", format_args!("{name}={renumbered}"));
        }
    }
}

/// `None` unless `list` has Slurm's numbers of the step's GPUs. UUIDs need no change.
fn renumbered(list: &str, step_gpus: &[usize]) -> Option<String> {
    let mut places = Vec::new();
    for entry in list.split(',') {
        let number: usize = entry.parse().ok()?;
        if !step_gpus.contains(&number) {
            return None;
        }
        places.push(step_gpus.iter().filter(|&&other| other < number).count().to_string());
    }
    Some(places.join(","))
}
