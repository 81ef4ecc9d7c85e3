//! The hook that runs in `srun`, before the step exists.
//!
//! It applies the site's rule for steps that ask for no GPU, refuses a GPU binding that cannot fit,
//! and records what is left to do on the nodes.

use std::os::unix::process::parent_id;

use anyhow::{Result, bail};
use steprun_discover::processes::Process;
use steprun_discover::slurm_conf;
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::policy::{BadBinding, DeviceScope, Inherit, Origin};

use super::binding::Binding;
use super::flags::SrunFlags;
use super::{LOGGER, NodeWork, direct, filter, recorded_work, report_fault};
use crate::config::Config;

/// The programs that an MPI launcher has `srun` start on each node, and that then start the ranks.
const MPI_DAEMONS: [&str; 5] =
    ["hydra_bstrap_proxy", "hydra_pmi_proxy", "orted", "pmi_proxy", "prted"];

/// The `srun` options, besides `--cpus-per-task`, that say how tasks are laid over cores and sockets.
const LAYOUT_OPTIONS: [&str; 4] =
    ["hint", "ntasks-per-core", "ntasks-per-socket", "threads-per-core"];

/// Prints the Slurm plugin's instructions for one step, or for one part of a heterogeneous step.
/// `words` are the options that are set in `srun`.
pub fn run(words: &[String]) -> Result<()> {
    // The shell of `salloc` and the daemons of `mpirun` ask for no GPU, but must keep all of the
    // job's GPUs for the programs that they start.
    let flags = &SrunFlags(words);
    if flags.is_set("interactive") || starts_mpi_daemons(flags) {
        return Ok(());
    }

    let mut config = load_config()?;
    config.apply_flag("gres.inherit", "--gres-inherit", flags.typed("gres-inherit"))?;

    // The rule on inheriting the job's GPUs applies only to a step that says nothing about GPUs.
    let mode = if flags.states_gpus() { Inherit::All } else { config.gres.inherit };
    let has_no_gpu = flags.asks_for_no_gpu() || mode == Inherit::None;
    let filters_gpus = config.confine.devices != DeviceScope::None;
    let mut work = NodeWork {
        binding: Binding::of(flags, config.gres.bad_binding == BadBinding::Warn),
        must_have_no_gpu: apply_inheritance(flags, &config, mode)?,
        deny_gpus: filters_gpus && has_no_gpu,
        deny_other_gpus: filters_gpus && filter::slurm_leaves_gpus_open(),
        ..NodeWork::default()
    };

    if config.slurm_place && !has_no_gpu && !binds_cpus_itself(flags) {
        work.placement = Some(placement_options(flags));
        work.prints_cpus = take_over_verbose(flags);
    }

    if let Some(binding) = &work.binding {
        if !binding.only_warns {
            check_binding(binding, flags, has_no_gpu)?;
        }
        if let Some(tres_bind) = flags.get("tres-bind")
            && let Some(respelled) = binding.respelled()
        {
            let old = format!("gpu:{}", binding.text);
            let new = format!("gpu:{respelled}");
            direct("option", format_args!("tres-bind={}", tres_bind.replacen(&old, &new, 1)));
        }
    }
    record_for_nodes(work, flags)
}

/// Adds `work` to the list of checks and changes that the Slurm plugin passes to the tasks, to be
/// made on their nodes. If the step has no work for the nodes, in any of its heterogeneous parts,
/// there is no list, and the plugin does not run `stepctl` there.
fn record_for_nodes(work: NodeWork, flags: &SrunFlags) -> Result<()> {
    let mut parts = recorded_work()?;
    if work == NodeWork::default() && parts.is_empty() {
        return Ok(());
    }
    // The plugin passes, as `part`, how many parts of a heterogeneous step come before this one.
    // Those parts may have recorded no work, so the list is padded.
    let earlier_parts = flags.get("part").and_then(|count| count.parse().ok()).unwrap_or(0);
    parts.resize_with(earlier_parts, NodeWork::default);
    parts.push(work);
    direct("for-tasks", serde_json::to_string(&parts)?);
    Ok(())
}

/// Loads the config. An error in the user's own config or variables refuses the step.
///
/// An error in the site's config is reported as a fault, and the step goes on with the defaults. Its
/// GPU binding is then still checked, but it gets no device filter, which the site may have turned off.
fn load_config() -> Result<Config> {
    let error = match Config::load(None, false) {
        Ok(config) => return Ok(config),
        Err(error) => error,
    };
    let Err(site_error) = Config::load_for_site() else { return Err(error.into()) };
    report_fault(&site_error.into());
    let mut config = Config::default();
    config.apply_variables(|name| std::env::var_os(name))?;
    config.confine.devices = DeviceScope::None;
    Ok(config)
}

/// Whether an MPI launcher has run this `srun`, to start its own daemon on each node.
fn starts_mpi_daemons(flags: &SrunFlags) -> bool {
    if flags.is_set("external-launcher") {
        return true;
    }
    // Older MPI launchers do not pass `--external-launcher`, so look at the command line of `srun`,
    // the parent.
    let line = Process::with_id(parent_id()).and_then(|srun| srun.title()).unwrap_or_default();
    let mut names = line.split('\0').filter_map(|word| word.rsplit('/').next());
    names.any(|name| MPI_DAEMONS.contains(&name))
}

/// Applies `mode`, the config's `gres.inherit`, to the step. Returns whether the nodes must refuse the
/// step if it turns out to have a GPU, because that cannot be settled in `srun`.
fn apply_inheritance(flags: &SrunFlags, config: &Config, mode: Inherit) -> Result<bool> {
    match (mode, flags.gpus_of_job()) {
        (Inherit::All, _) | (_, Some(0)) => Ok(false),
        (Inherit::Require, None) => Ok(true),
        // The step's `--gres` names resources other than GPUs, which `--gres=none` would take away.
        // So the option is kept, and the nodes check whether the step has been given a GPU.
        _ if flags.is_set("gres") => Ok(true),
        (Inherit::Require, Some(count)) => bail!(Refusal::must_state_gpus(&how_to_take(count))),
        (Inherit::None, count) => {
            direct("option", "gres=none");
            // A user who has chosen the mode of `gres.inherit`, by a flag or a variable, needs no
            // note about its effect.
            let origin = config.origin("gres.inherit");
            let is_users_choice = matches!(origin, Some(Origin::Flag(_) | Origin::Variable(_)));
            if let Some(count) = count
                && !is_users_choice
                && !flags.is_set("quiet")
            {
                LOGGER.say(&Notice::inherits_no_gpu(&how_to_take(count)));
            }
            Ok(false)
        }
    }
}

/// Returns the advice on how a step can ask for all of the `count` GPUs that its job has.
pub(super) fn how_to_take(count: usize) -> String {
    format!("--gres=gpu:{count} takes the job's")
}

/// Refuses a GPU binding that would be wrong however Slurm laid the step out. The nodes check every
/// other case, once the layout is known.
fn check_binding(binding: &Binding, flags: &SrunFlags, has_no_gpu: bool) -> Result<(), Refusal> {
    let is_list = binding.is_list()?;

    // If the step has no GPU, the check of its GPU binding does not depend on its real number of
    // tasks. Two tasks are assumed, because Slurm ignores the GPU binding of a lone task.
    let most_gpus = flags.most_gpus();
    if has_no_gpu || most_gpus == Some(0) {
        return binding.check(2, &[], true);
    }
    let Some(tasks) = flags.most_tasks() else { return Ok(()) };
    let Some(gpus) = most_gpus else { return Ok(()) };

    // On several nodes, each node has fewer tasks and GPUs than the step's totals. Only a `map_gpu`
    // or `mask_gpu` list that was written for this step's tasks is then sure to be wrong on the
    // nodes if it is wrong for the totals.
    let is_list_for_this_step = is_list && (binding.is_typed || !binding.has_own_tasks);
    if !flags.is_on_one_node() && !is_list_for_this_step {
        return Ok(());
    }
    let Err(refusal) = binding.check(tasks, &numbers_below(gpus), true) else { return Ok(()) };

    // Without `ConstrainDevices`, a `map_gpu` or `mask_gpu` list has the node's own numbers for
    // GPUs, and the step's GPUs are not chosen yet. The list is then refused only if no choice of
    // GPUs could make it fit.
    if is_list
        && !slurm_conf::constrains_devices()
        && binding.check(tasks, &numbers_below(MAX_GPUS), true).is_ok()
    {
        return Ok(());
    }
    Err(refusal)
}

fn numbers_below(count: usize) -> Vec<usize> {
    (0..count).collect()
}

/// Whether the step has its own wishes for its tasks' CPUs, which `slurm.place` must not override.
fn binds_cpus_itself(flags: &SrunFlags) -> bool {
    flags.get("cpu-bind").is_some_and(|value| !is_verbose(value) && !is_quiet(value))
        || flags.typed("distribution").is_some_and(|value| value.contains(':'))
        || flags.is_set("mem-bind")
        || flags.is_set("overcommit")
}

/// Returns the names and values of the step's options that bear on which CPUs each task gets.
fn placement_options(flags: &SrunFlags) -> Vec<(String, String)> {
    let mut options = Vec::new();
    for name in ["cpus-per-task"].into_iter().chain(LAYOUT_OPTIONS) {
        if let Some(value) = flags.get(name) {
            options.push((name.into(), value.into()));
        }
    }
    options
}

fn is_verbose(cpu_bind: &str) -> bool {
    matches!(cpu_bind.to_lowercase().as_str(), "verbose" | "v")
}

fn is_quiet(cpu_bind: &str) -> bool {
    matches!(cpu_bind.to_lowercase().as_str(), "quiet" | "q")
}

/// Removes `--cpu-bind=verbose` from `srun`'s options, since Slurm would print each task's CPUs
/// before steprun's Slurm plugin has changed them. Returns whether the option was removed, in which
/// case the tasks must print their CPUs themselves.
fn take_over_verbose(flags: &SrunFlags) -> bool {
    // Slurm stores the options that lay tasks over cores and sockets together with `--cpu-bind`, so
    // resetting `--cpu-bind` would undo those options.
    let has_layout = LAYOUT_OPTIONS.iter().any(|name| flags.is_set(name));
    if has_layout || !flags.get("cpu-bind").is_some_and(is_verbose) {
        return false;
    }
    direct("reset-option", "cpu-bind");
    true
}
