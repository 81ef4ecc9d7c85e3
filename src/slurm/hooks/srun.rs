//! In `srun`, before the step exists: the site's inheritance mode, and the bindings that cannot fit.

use std::os::unix::process::parent_id;

use anyhow::{Result, bail};
use steprun_discover::slurm_conf;
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::policy::{BadBinding, DeviceScope, Inherit, Origin};
use steprun_plan::request::GpuBind;

use super::binding::Binding;
use super::flags::Flags;
use super::{LOGGER, Part, filter, order, parts, report_fault};
use crate::config::Config;

/// What MPI launchers start on each node. The ranks have only what these inherit.
const DAEMONS: [&str; 5] = ["hydra_bstrap_proxy", "hydra_pmi_proxy", "orted", "pmi_proxy", "prted"];

pub fn run(words: &[String]) -> Result<()> {
    let flags = &Flags(words);
    if flags.get("interactive").is_some() || starts_a_launchers_daemons(flags) {
        return Ok(());
    }
    let mut config = load_config()?;
    config.apply_flag("gres.inherit", "--gres-inherit", flags.typed("gres-inherit"))?;
    let mode = if flags.states_gpus() { Inherit::All } else { config.gres.inherit };
    let has_no_gpu = flags.asks_for_no_gpu() || mode == Inherit::None;
    let filters_gpus = config.confine.devices != DeviceScope::None;
    let mut part = Part {
        binding: Binding::of(flags, config.gres.bad_binding == BadBinding::Warn),
        must_have_no_gpu: inherit(flags, &config, mode)?,
        deny_gpus: filters_gpus && has_no_gpu,
        deny_other_gpus: filters_gpus && filter::is_left_to_us(),
        ..Part::default()
    };
    if config.slurm_place && !has_no_gpu {
        part.placement = placement(flags);
        part.prints_cpus = part.placement.is_some() && take_over_verbose(flags);
    }
    if let Some(binding) = &part.binding {
        if !binding.only_warns {
            check(binding, flags, has_no_gpu)?;
        }
        let respelled = flags.get("tres-bind").and_then(|all| binding.respelled(all));
        respelled.inspect(|all| order("option", format_args!("tres-bind={all}")));
    }
    let mut parts = parts()?;
    if part != Part::default() || !parts.is_empty() {
        let earlier = flags.get("part").and_then(|count| count.parse().ok()).unwrap_or(0);
        parts.resize_with(earlier, Part::default);
        parts.push(part);
        order("for-tasks", serde_json::to_string(&parts)?);
    }
    Ok(())
}

/// A fault in the user's own config or variables refuses the step. With a fault in the site's, the
/// step's binding is still checked, and nothing is done that the site may have turned off.
fn load_config() -> Result<Config> {
    let error = match Config::load(None, false) {
        Ok(config) => return Ok(config),
        Err(error) => error,
    };
    let Err(site_error) = Config::load_for_site() else {
        return Err(error);
    };
    report_fault(&site_error);
    let mut config = Config::default();
    config.apply_variables(|name| std::env::var_os(name))?;
    config.confine.devices = DeviceScope::None;
    Ok(config)
}

fn starts_a_launchers_daemons(flags: &Flags) -> bool {
    let line = std::fs::read(format!("/proc/{}/cmdline", parent_id())).unwrap_or_default();
    let mut names =
        line.split(|&byte| byte == 0).filter_map(|it| it.rsplit(|&it| it == b'/').next());
    flags.get("external-launcher").is_some()
        || names.any(|name| DAEMONS.iter().any(|daemon| daemon.as_bytes() == name))
}

/// Returns whether only the nodes can tell that the step has GPUs which it must ask for.
fn inherit(flags: &Flags, config: &Config, mode: Inherit) -> Result<bool> {
    let how = |count| format!("--gres=gpu:{count} takes the job's");
    match (mode, flags.gpus_of_job()) {
        (Inherit::All, _) | (_, Some(0)) => {}
        (Inherit::Require, None) => return Ok(true),
        // `--gres=none` would take the step's other resources away.
        _ if flags.get("gres").is_some() => return Ok(true),
        (Inherit::Require, Some(count)) => bail!(Refusal::must_state_gpus(&how(count))),
        (Inherit::None, count) => {
            order("option", "gres=none");
            let origin = config.origin("gres.inherit");
            let is_chosen = matches!(origin, Some(Origin::Flag(_) | Origin::Variable(_)));
            if let Some(count) = count.filter(|_| !is_chosen && flags.get("quiet").is_none()) {
                LOGGER.say(&Notice::inherits_no_gpu(&how(count)));
            }
        }
    }
    Ok(false)
}

/// Refuses what would be wrong however Slurm laid the step out.
fn check(binding: &Binding, flags: &Flags, has_no_gpu: bool) -> Result<(), Refusal> {
    let is_list = binding.parse()?.is_some_and(|it| matches!(it.value, GpuBind::List(_)));
    let first = |count| Vec::from_iter(0..count);
    let (tasks, gpus) = match (flags.most_tasks(), flags.most_gpus()) {
        (_, gpus) if has_no_gpu || gpus == Some(0) => return binding.check(2, &[], true),
        (Some(tasks), Some(gpus)) => (tasks, gpus),
        _ => return Ok(()),
    };
    // On several nodes, one has fewer tasks. For a list, that turns a stray entry into a spare one.
    if !(flags.is_on_one_node() || is_list && (binding.is_typed || !binding.has_own_tasks)) {
        return Ok(());
    }
    binding.check(tasks, &first(gpus), true).or_else(|refusal| {
        // Otherwise a list has the node's own numbers for GPUs that are not chosen yet.
        let is_sure = !is_list || slurm_conf::constrains_devices();
        let may_fit = !is_sure && binding.check(tasks, &first(MAX_GPUS), true).is_ok();
        if may_fit { Ok(()) } else { Err(refusal) }
    })
}

/// Slurm records these options together with `--cpu-bind`, so resetting that flag would undo them.
const SHAPE_OPTIONS: [&str; 4] =
    ["hint", "ntasks-per-core", "ntasks-per-socket", "threads-per-core"];

/// The flags to place the step by. `None` if the step gives a binding of CPUs.
fn placement(flags: &Flags) -> Option<Vec<(String, String)>> {
    let binds = flags.get("cpu-bind").is_some_and(|it| !is_verbose(it) && !is_quiet(it))
        || flags.typed("distribution").is_some_and(|order| order.contains(':'))
        || flags.get("mem-bind").or(flags.get("overcommit")).is_some();
    let kept = ["cpus-per-task"].into_iter().chain(SHAPE_OPTIONS);
    let given = kept.filter_map(|name| Some((name.into(), flags.get(name)?.into())));
    (!binds).then(|| given.collect())
}

fn is_verbose(cpu_bind: &str) -> bool {
    matches!(cpu_bind.to_lowercase().as_str(), "verbose" | "v")
}

fn is_quiet(cpu_bind: &str) -> bool {
    matches!(cpu_bind.to_lowercase().as_str(), "quiet" | "q")
}

/// Under `--cpu-bind=verbose` Slurm prints each task's mask before we move the task. This takes the
/// flag from Slurm where that changes nothing else, and returns whether it has.
fn take_over_verbose(flags: &Flags) -> bool {
    let has_shape = SHAPE_OPTIONS.iter().any(|name| flags.get(name).is_some());
    if has_shape || !flags.get("cpu-bind").is_some_and(is_verbose) {
        return false;
    }
    order("reset-option", "cpu-bind");
    true
}
