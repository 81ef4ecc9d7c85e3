//! The flags of `srun` that we do not have, and what to do instead.

use std::env::var_os;

use clap::Command;
use steprun_plan::message::Refusal;

use crate::launch::program::Program;

/// Flags, separated by spaces, and their remedy.
const LACKING: &[(&str, &str)] = &[
    (
        "-A --account -b --begin --bb --bbf -M --clusters --cluster-constraint --comment -C --constraint \
         --contiguous --cores-per-socket -S --core-spec --deadline --delay-boot -d --dependency --extra \
         -B --extra-node-info -H --hold -L --licenses --mail-type --mail-user --mcs-label --mincpus \
         --network --nice -s --oversubscribe -p --partition --power --prefer --priority -q --qos --reboot \
         --reservation --resv-ports --segment --sockets-per-node --spread-job --stepmgr --switches \
         --thread-spec --time-min --tmp --use-min-nodes --wckey --x11 --cpu-freq --gpu-freq",
        "it shapes the job, not a step: give it to sbatch or salloc",
    ),
    (
        "-w --nodelist -F --nodefile -x --exclude -r --relative --het-group -k --no-kill --jobid \
         -Z --no-allocate --external-launcher",
        "let srun choose the nodes: srun --ntasks-per-node=1 FLAG ... steprun ...",
    ),
    ("--test-only", "use --dry-run"),
    ("--whole", "leave it out: a step that asks for no CPUs runs on all the job's"),
    ("--prolog --epilog", "run it before or after steprun, or use --task-prolog and --task-epilog"),
    ("--propagate -E --preserve-env", "leave it out: tasks inherit your limits and environment"),
    ("--acctg-freq --profile", "use --report, or stepctl usage"),
    (
        "--bcast --bcast-exclude --compress --send-libs",
        "leave it out, or copy the program with sbcast first",
    ),
    ("--container --container-id", "make the container's runtime the command"),
    ("--uid --gid", "a manager names the user in the allocation: see \"Privilege\" in steprun(1)"),
    ("--mem-update --oom-kill-step", "use -K to end the step when a task is killed"),
    ("--slurmd-debug", "use --verbose"),
    ("-X --disable-status --quit-on-interrupt", "leave it out: Ctrl-C goes straight to the tasks"),
    ("-T --threads --msg-timeout", "leave it out: it tunes srun's messages between nodes"),
    ("--usage", "use --help"),
];

/// For a `flag` that clap does not know: one of ours that is misspelt or too short, or one of srun's.
pub fn refusal(flag: &str, ours: &Command) -> Option<Refusal> {
    let flag = flag.split('=').next()?;
    let lacking = || {
        LACKING
            .iter()
            .flat_map(|(flags, remedy)| flags.split_whitespace().map(move |name| (name, *remedy)))
    };
    let refuse = |(name, remedy): (&str, &str)| {
        let needs_slurm = ["sbatch", "srun -", "sbcast"].iter().any(|word| remedy.contains(word));
        let remedy = match needs_slurm && !has_slurm() {
            true => "leave it out: it is for a Slurm cluster, and this machine is in none",
            false => remedy,
        };
        Refusal::bad_flag(format!("steprun does not have srun's {name}"))
            .remedy(remedy.replace("FLAG", name))
    };
    if let Some(found) = lacking().find(|(name, _)| *name == flag) {
        return Some(refuse(found));
    }
    let start = flag.strip_prefix("--")?;
    let longs =
        ours.get_arguments().filter(|each| !each.is_hide_set()).filter_map(|each| each.get_long());
    let meanings: Vec<String> =
        longs.filter(|long| long.starts_with(start)).map(|long| format!("--{long}")).collect();
    let dashed = start.replace('_', "-");
    if dashed != start && ours.get_arguments().any(|each| each.get_long() == Some(&dashed)) {
        return Some(
            Refusal::bad_flag(format!("there is no {flag}")).remedy(format!("write --{dashed}")),
        );
    } else if meanings.is_empty() {
        return lacking().find(|(name, _)| name.starts_with(flag)).map(refuse);
    }
    Some(
        Refusal::bad_flag(format!("{flag} is too short to tell"))
            .remedy(format!("write {}", meanings.join(" or "))),
    )
}

fn has_slurm() -> bool {
    var_os("SLURM_JOB_ID").is_some()
        || Program::find(&["sbatch".into()], var_os("PATH").as_deref()).is_ok()
}

pub fn refuse_threads(_: &str) -> Result<String, &'static str> {
    Err("steprun does not have srun's --threads\nfor a core's threads, use --threads-per-core")
}
