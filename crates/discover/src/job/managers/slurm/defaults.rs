//! `srun`'s input variables, through which `#SBATCH` lines reach a bare `steprun`.

use std::env::var_os;
use std::ffi::{OsStr, OsString};

use steprun_plan::message::{Notice, Refusal};

use super::lists::{self, PerNode};
use super::place::Place;
use crate::job::grant::{Fact, Grant};
use crate::job::variables::{Variables, number, positive};

/// Slurm 22.05 and 23.02 have users export the first by hand, so it outranks the second.
const CPUS_PER_TASK: [&str; 2] = ["SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_TASK"];

/// Those that hold just what the flag takes. `SLURM_GPUS_PER_NODE` and its kin are not among them:
/// they say how the job came by its GPUs, which are already the allocation.
const PLAIN: [(&str, &str); 7] = [
    ("cpus-per-gpu", "SLURM_CPUS_PER_GPU"),
    ("gres-flags", "SLURM_GRES_FLAGS"),
    ("ntasks-per-core", "SLURM_NTASKS_PER_CORE"),
    ("ntasks-per-gpu", "SLURM_NTASKS_PER_GPU"),
    ("ntasks-per-socket", "SLURM_NTASKS_PER_SOCKET"),
    ("overcommit", "SLURM_OVERCOMMIT"),
    ("threads-per-core", "SLURM_THREADS_PER_CORE"),
];

/// Those that would change what `srun` does with a step, and that we have no flag for.
const UNREAD: &str = "SLURM_BCAST SLURM_CPU_FREQ_REQ SLURM_GPU_FREQ SLURM_EPILOG SLURM_PROLOG \
    SLURM_PROFILE SLURM_RESV_PORTS SLURM_STEP_GRES SRUN_CONTAINER SRUN_CONTAINER_ID";

pub fn add(grant: &mut Grant, variables: &Variables, place: Place) -> Result<(), Refusal> {
    let cpu_bind = unless_reported(variables, "SLURM_CPU_BIND");
    let mut defaults = vec![
        ("hint", hint(variables, cpu_bind.as_ref())),
        ("cpu-bind", cpu_bind),
        ("mem-bind", unless_reported(variables, "SLURM_MEM_BIND")),
    ];
    // In a task of srun the rest describe that step, and this task is all that we have of it.
    if place != Place::Step {
        let nodes = grant.nodes.as_ref().map_or(1, |nodes| nodes.value);
        let gpus_per_task = variables
            .text("SLURM_GPUS_PER_TASK")
            .or_else(|| part_of(variables, "SLURM_TRES_PER_TASK", lists::gpus_in_tres));
        defaults.extend([
            ("ntasks", tasks_here(variables, nodes, place)?.map(|it| it.map(|n| n.to_string()))),
            ("cpus-per-task", cpus_per_task(variables, &mut grant.notices)),
            ("gpu-bind", gpu_binding(variables, gpus_per_task.as_ref())),
            ("gpus-per-task", gpus_per_task),
            ("distribution", distribution(variables)),
        ]);
        defaults.extend(PLAIN.map(|(flag, name)| (flag, variables.text(name))));
        grant.notices.extend(variables.get("SLURM_GRES").map(|gres| {
            Notice::note(format!("SLURM_GRES is not read, as only flags ask: pass --gres={gres}"))
        }));
        for name in UNREAD.split_whitespace().filter(|name| variables.get(name).is_some()) {
            grant.notices.push(Notice::note(format!("{name} is not read: only srun obeys it")));
        }
    }
    let given = defaults.into_iter().filter_map(|(flag, it)| Some(it?.as_default(flag)));
    grant.inherited.extend(given);
    Ok(())
}

/// A step reports its binding in the variable that users ask through, and again in parts. If the
/// parts add up to the whole, no user has written it since.
fn unless_reported(variables: &Variables, name: &str) -> Option<Fact<String>> {
    let whole = variables.text(name)?;
    let part = |suffix: &str| variables.get(&format!("{name}_{suffix}"));
    let (Some(kind), list) = (variables.raw(&format!("{name}_TYPE")), part("LIST")) else {
        return Some(whole);
    };
    let binding = Some(kind + &list.unwrap_or_default()).filter(|binding| !binding.is_empty());
    let report: Vec<_> =
        [part("VERBOSE"), part("PREFER"), binding.clone()].into_iter().flatten().collect();
    let is_report = whole.value == report.join(",")
        || binding.is_some_and(|binding| whole.value == format!("quiet,{binding}"));
    (!is_report).then_some(whole)
}

/// srun lets the variables that say the same thing more exactly outrank it.
fn hint(variables: &Variables, cpu_bind: Option<&Fact<String>>) -> Option<Fact<String>> {
    let binds = cpu_bind.is_some_and(|it| !matches!(&*it.value, "v" | "verbose" | "q" | "quiet"));
    let is_outranked =
        binds || variables.has("SLURM_THREADS_PER_CORE") || variables.has("SLURM_NTASKS_PER_CORE");
    variables.text("SLURM_HINT").filter(|_| !is_outranked)
}

fn tasks_here(
    variables: &Variables,
    nodes: usize,
    place: Place,
) -> Result<Option<Fact<usize>>, Refusal> {
    let per_node = variables.read("SLURM_TASKS_PER_NODE", PerNode::parse)?;
    let total = variables.read_first(["SLURM_NTASKS", "SLURM_NPROCS"], positive)?;
    let is_the_submitting_steps = |total: &Fact<usize>| {
        place == Place::JobFromStep
            && variables.get("SLURM_STEP_NUM_TASKS") == Some(total.value.to_string())
            && per_node.as_ref().is_some_and(|counts| counts.value.total() != total.value)
    };
    // With no task count, Slurm fills SLURM_TASKS_PER_NODE in from the CPUs, and srun ignores it.
    let Some(total) = total.filter(|total| !is_the_submitting_steps(total)) else {
        return variables.read("SLURM_NTASKS_PER_NODE", positive);
    };
    if nodes == 1 {
        return Ok(Some(total));
    }
    let here = variables.read("SLURM_NODEID", number)?.map_or(0, |id| id.value);
    let listed = per_node.and_then(|counts| Some(Fact::new(counts.value.on(here)?, counts.source)));
    Ok(listed.or(Some(total.map(|total| total.div_ceil(nodes)))))
}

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

/// `--gpus-per-task=N` makes sbatch export `per_task:N`, which must not outlive a flag that
/// overrides N.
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

fn part_of(
    variables: &Variables,
    name: &str,
    part: fn(&str) -> Option<String>,
) -> Option<Fact<String>> {
    Some(Fact::new(part(&variables.get(name)?)?, name))
}

/// Of two for one flag, the later wins.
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
const SWITCHES: [(&str, &str); 5] = [
    ("SLURM_LABELIO", "--label"),
    ("SLURM_UNBUFFEREDIO", "--unbuffered"),
    ("SLURM_EXACT", "--exact"),
    ("SLURM_EXCLUSIVE", "--exclusive"),
    ("SLURM_OVERLAP", "--overlap"),
];

/// A variable, and the word of a command line that it stands for.
#[derive(Debug)]
pub struct ImpliedFlag {
    pub variable: &'static str,
    pub word: OsString,
}

impl ImpliedFlag {
    /// None in a task: whatever started that has obeyed them already.
    pub fn all() -> Vec<Self> {
        if super::job(&Variables::Ours).is_none() || var_os("STEPRUN_STEP_ID").is_some() {
            return Vec::new();
        }
        let values = VALUES.into_iter().filter_map(|(variable, flag)| {
            // Cray's sites set the type for every job, whether or not it uses MPI.
            let is_crays = |value: &OsString| flag == "--mpi" && value == "cray_shasta";
            let value = var_os(variable).filter(|value| !value.is_empty() && !is_crays(value))?;
            Some(Self { variable, word: [OsStr::new(flag), &value].join(OsStr::new("=")) })
        });
        let switches = SWITCHES.into_iter().filter(|(variable, _)| is_on(variable));
        let switches = switches.map(|(variable, flag)| Self { variable, word: flag.into() });
        let mut flags: Vec<Self> = values.chain(switches).collect();
        if !flags.is_empty() && Place::find(&Variables::Ours) == Place::Step {
            flags.clear();
        }
        flags
    }
}

/// As `srun` reads it.
fn is_on(variable: &str) -> bool {
    Variables::Ours.raw(variable).is_some_and(|value| {
        value.is_empty()
            || value.eq_ignore_ascii_case("yes")
            || value.parse::<i64>().is_ok_and(|number| number != 0)
    })
}
