//! Reads the input variables of `srun`, such as `SLURM_NTASKS`. Through these variables a job's
//! `#SBATCH` lines become the defaults of steprun's flags, as they do for `srun`.

use std::env::var_os;
use std::ffi::{OsStr, OsString};

use steprun_plan::message::{Notice, Refusal};

use super::lists::{self, PerNode};
use super::part::JobPart;
use crate::fact::Fact;
use crate::job::grant::Grant;
use crate::job::variables::{Variables, number, positive};

/// The variables that give a default to `--cpus-per-task`. If both are set, the first wins. Under
/// Slurm 22.05 and 23.02, users export `SRUN_CPUS_PER_TASK` by hand.
const CPUS_PER_TASK: [&str; 2] = ["SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_TASK"];

/// Pairs of a flag and the variable whose value is passed to that flag unchanged.
///
/// `SLURM_GPUS_PER_NODE` and similar variables are left out on purpose. They record how the job
/// asked for its GPUs, and those GPUs are already the allocation.
const PLAIN: [(&str, &str); 7] = [
    ("cpus-per-gpu", "SLURM_CPUS_PER_GPU"),
    ("gres-flags", "SLURM_GRES_FLAGS"),
    ("ntasks-per-core", "SLURM_NTASKS_PER_CORE"),
    ("ntasks-per-gpu", "SLURM_NTASKS_PER_GPU"),
    ("ntasks-per-socket", "SLURM_NTASKS_PER_SOCKET"),
    ("overcommit", "SLURM_OVERCOMMIT"),
    ("threads-per-core", "SLURM_THREADS_PER_CORE"),
];

/// The variables that would change what `srun` does with a step, and for which steprun has no flag.
const UNREAD: &str = "SLURM_BCAST SLURM_CPU_FREQ_REQ SLURM_GPU_FREQ SLURM_EPILOG SLURM_PROLOG \
    SLURM_PROFILE SLURM_RESV_PORTS SLURM_STEP_GRES SRUN_CONTAINER SRUN_CONTAINER_ID";

/// Adds to `grant` the defaults that Slurm's variables give to the flags that place tasks.
pub fn add(grant: &mut Grant, variables: &Variables, job_part: JobPart) -> Result<(), Refusal> {
    let cpu_bind = unless_reported(variables, "SLURM_CPU_BIND");
    let mut defaults = vec![
        ("hint", hint(variables, cpu_bind.as_ref())),
        ("cpu-bind", cpu_bind),
        ("mem-bind", unless_reported(variables, "SLURM_MEM_BIND")),
    ];
    // In a task of `srun`, variables such as SLURM_NTASKS describe that whole Slurm step, of which
    // this process has only one task's share. So they give no defaults to steprun's flags there.
    if job_part != JobPart::Step {
        let nodes = grant.nodes.as_ref().map_or(1, |nodes| nodes.value);
        let gpus_per_task = variables
            .text("SLURM_GPUS_PER_TASK")
            .or_else(|| part_of(variables, "SLURM_TRES_PER_TASK", lists::gpus_in_tres));
        defaults.extend([
            ("ntasks", tasks_here(variables, nodes, job_part)?.map(|it| it.map(|n| n.to_string()))),
            ("cpus-per-task", cpus_per_task(variables, &mut grant.notices)),
            ("gpu-bind", gpu_binding(variables, gpus_per_task.as_ref())),
            ("gpus-per-task", gpus_per_task),
            ("distribution", distribution(variables)),
        ]);
        defaults.extend(PLAIN.map(|(flag, name)| (flag, variables.text(name))));
        if let Some(gres) = variables.get("SLURM_GRES") {
            let note = format!("SLURM_GRES is not read, as only flags ask: pass --gres={gres}");
            grant.notices.push(Notice::note(note));
        }
        for name in UNREAD.split_whitespace().filter(|name| variables.get(name).is_some()) {
            grant.notices.push(Notice::note(format!("{name} is not read: only srun obeys it")));
        }
    }
    for (flag, value) in defaults {
        if let Some(value) = value {
            grant.inherited.push(value.as_default(flag));
        }
    }
    Ok(())
}

/// Returns `SLURM_CPU_BIND` or `SLURM_MEM_BIND`, if a user set that variable to ask for a binding.
///
/// Slurm also writes the variable itself, to report a step's binding, and then repeats the parts in
/// variables that end in `_VERBOSE`, `_PREFER`, `_TYPE` and `_LIST`. If the parts add up to the
/// whole value, the value is Slurm's report and not a request.
fn unless_reported(variables: &Variables, name: &str) -> Option<Fact<String>> {
    let whole = variables.text(name)?;
    let Some(kind) = variables.raw(&format!("{name}_TYPE")) else { return Some(whole) };
    let binding = kind + &variables.get(&format!("{name}_LIST")).unwrap_or_default();
    let mut parts = Vec::new();
    parts.extend(variables.get(&format!("{name}_VERBOSE")));
    parts.extend(variables.get(&format!("{name}_PREFER")));
    if !binding.is_empty() {
        if whole.value == format!("quiet,{binding}") {
            return None;
        }
        parts.push(binding);
    }
    if whole.value == parts.join(",") { None } else { Some(whole) }
}

/// Returns `SLURM_HINT`, unless a more exact variable about CPU binding or threads is set. `srun`
/// ignores the hint in that case too.
fn hint(variables: &Variables, cpu_bind: Option<&Fact<String>>) -> Option<Fact<String>> {
    let binds = cpu_bind.is_some_and(|it| !matches!(&*it.value, "v" | "verbose" | "q" | "quiet"));
    let is_outranked =
        binds || variables.has("SLURM_THREADS_PER_CORE") || variables.has("SLURM_NTASKS_PER_CORE");
    if is_outranked { None } else { variables.text("SLURM_HINT") }
}

/// Returns how many tasks `srun` would start on this node if it were given no flags.
fn tasks_here(
    variables: &Variables,
    nodes: usize,
    job_part: JobPart,
) -> Result<Option<Fact<usize>>, Refusal> {
    let per_node = variables.read("SLURM_TASKS_PER_NODE", PerNode::parse)?;
    let mut total = variables.read_first(["SLURM_NTASKS", "SLURM_NPROCS"], positive)?;
    // A job that was submitted from a step inherits that step's SLURM_NTASKS, which is stale.
    if job_part == JobPart::JobFromStep
        && let Some(tasks) = &total
        && variables.get("SLURM_STEP_NUM_TASKS") == Some(tasks.value.to_string())
        && per_node.as_ref().is_some_and(|counts| counts.value.total() != tasks.value)
    {
        total = None;
    }
    // For a job with no task count, Slurm derives SLURM_TASKS_PER_NODE from the job's CPUs, and
    // `srun` ignores that variable.
    let Some(total) = total else {
        return variables.read("SLURM_NTASKS_PER_NODE", positive);
    };
    if nodes == 1 {
        return Ok(Some(total));
    }
    let here = variables.read("SLURM_NODEID", number)?.map_or(0, |id| id.value);
    let listed = per_node.and_then(|counts| Some(Fact::new(counts.value.on(here)?, counts.source)));
    Ok(listed.or(Some(total.map(|total| total.div_ceil(nodes)))))
}

/// Returns the default for `--cpus-per-task`, and warns if Slurm's variables disagree about it.
fn cpus_per_task(variables: &Variables, notices: &mut Vec<Notice>) -> Option<Fact<String>> {
    let own = CPUS_PER_TASK.into_iter().filter_map(|name| variables.text(name));
    let mut stated = own.chain(part_of(variables, "SLURM_TRES_PER_TASK", lists::cpus_in_tres));
    let first = stated.next()?;
    if let Some(other) = stated.find(|other| other.value != first.value) {
        notices.push(Notice::warning(format!(
            "{} gives {} CPUs for each task, but {} gives {}; the default is {}",
            first.source, first.value, other.source, other.value, first.value
        )));
    }
    Some(first)
}

/// Returns the default for `--gpu-bind`. `sbatch --gpus-per-task=N` exports the binding
/// `per_task:N` by itself. That binding is dropped, since it would be wrong for a step that gives
/// another `--gpus-per-task`.
fn gpu_binding(variables: &Variables, per_task: Option<&Fact<String>>) -> Option<Fact<String>> {
    let count = per_task.and_then(|gpus| gpus.value.rsplit(':').next());
    let implied = count.map(|count| format!("per_task:{count}"));
    let binding = variables
        .text("SLURM_GPU_BIND")
        .or_else(|| part_of(variables, "SLURM_TRES_BIND", lists::gpu_binding_in_tres));
    binding.filter(|binding| Some(&binding.value) != implied.as_ref())
}

fn distribution(variables: &Variables) -> Option<Fact<String>> {
    let named = variables.text("SLURM_DISTRIBUTION").filter(|it| it.value != "unknown")?;
    Some(match variables.get("SLURM_DIST_PLANESIZE") {
        Some(size) if named.value == "plane" => named.map(|_| format!("plane={size}")),
        _ => named,
    })
}

/// Applies the function `part` to the value of the environment variable `name`, and returns the
/// piece of that value which the function picks out.
fn part_of(
    variables: &Variables,
    name: &str,
    part: fn(&str) -> Option<String>,
) -> Option<Fact<String>> {
    Some(Fact::new(part(&variables.get(name)?)?, name))
}

/// Pairs of one of `srun`'s input variables and the flag that takes the variable's value. Where two
/// variables are for one flag, the later in this table wins.
const VALUES: [(&str, &str); 16] = [
    ("SLURM_EXPORT_ENV", "--export"),
    ("SRUN_EXPORT_ENV", "--export"),
    ("SLURM_REMOTE_CWD", "--chdir"),
    ("SLURM_WORKING_DIR", "--chdir"),
    ("SLURM_IMMEDIATE", "--immediate"),
    ("SLURM_MPI_TYPE", "--mpi"),
    ("SLURM_SIGNAL", "--signal"),
    ("SLURM_KILL_BAD_EXIT", "--kill-on-bad-exit"),
    ("SLURM_OPEN_MODE", "--open-mode"),
    ("SLURM_TASK_EPILOG", "--task-epilog"),
    ("SLURM_TASK_PROLOG", "--task-prolog"),
    ("SLURM_TIMELIMIT", "--time"),
    ("SLURM_WAIT", "--wait"),
    ("SRUN_ERROR", "--error"),
    ("SRUN_INPUT", "--input"),
    ("SRUN_OUTPUT", "--output"),
];

/// Pairs of one of `srun`'s input variables and the flag, with no value, that it turns on.
const SWITCHES: [(&str, &str); 5] = [
    ("SLURM_LABELIO", "--label"),
    ("SLURM_UNBUFFEREDIO", "--unbuffered"),
    ("SLURM_EXACT", "--exact"),
    ("SLURM_EXCLUSIVE", "--exclusive"),
    ("SLURM_OVERLAP", "--overlap"),
];

/// One of `srun`'s input variables that is set, and the command-line word that it stands for.
#[derive(Debug)]
pub struct ImpliedFlag {
    pub variable: &'static str,
    pub word: OsString,
}

impl ImpliedFlag {
    /// Returns the flags that this process's variables imply in a Slurm job. Inside a task there
    /// are none, since whatever started that task has already acted on `srun`'s input variables.
    pub fn all() -> Vec<Self> {
        let mut flags = Vec::new();
        if super::job(&Variables::Ours).is_none() || var_os("STEPRUN_STEP_ID").is_some() {
            return flags;
        }
        for (variable, flag) in VALUES {
            let value = var_os(variable).unwrap_or_default();
            // Cray's sites set the MPI type `cray_shasta` for every job, whether or not the job
            // uses MPI.
            let is_site_wide = flag == "--mpi" && value == "cray_shasta";
            if !value.is_empty() && !is_site_wide {
                flags.push(Self {
                    variable,
                    word: [OsStr::new(flag), &value].join(OsStr::new("=")),
                });
            }
        }
        for (variable, flag) in SWITCHES {
            if is_on(variable) {
                flags.push(Self { variable, word: flag.into() });
            }
        }
        if !flags.is_empty() && JobPart::find(&Variables::Ours) == JobPart::Step {
            flags.clear();
        }
        flags
    }
}

/// Whether `srun` would take the variable to turn its flag on: the value is empty, `yes`, or a
/// number other than 0.
fn is_on(variable: &str) -> bool {
    Variables::Ours.raw(variable).is_some_and(|value| {
        value.is_empty()
            || value.eq_ignore_ascii_case("yes")
            || value.parse::<i64>().is_ok_and(|number| number != 0)
    })
}
