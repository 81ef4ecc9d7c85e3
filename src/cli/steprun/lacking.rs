//! The flags of `srun` that we do not have, and what to do instead.

use std::env::var_os;
use std::ffi::OsString;

use clap::{Arg, ArgAction, Command};
use steprun_plan::message::Refusal;

use crate::exec::launch::program::Program;
use crate::render::shell_words;

/// Flags that mean nothing here. Each is its letter, its name, and `=` or `[=]` if it has a value.
const HARMLESS: &str = "comment= E,preserve-env propagate[=] whole X,disable-status \
    quit-on-interrupt k,no-kill[=] msg-timeout= treewidth= slurmd-debug= acctg-freq=";

/// The same for those that shape a job, and that `srun` too ignores inside one.
const OF_A_JOB: &str = "A,account= b,begin= bb= bbf= M,clusters= cluster-constraint= \
    consolidate-segments contiguous cores-per-socket= S,core-spec= deadline= delay-boot= \
    d,dependency= extra= H,hold L,licenses= mail-type= mail-user= mcs-label= mincpus= nice[=] \
    s,oversubscribe p,partition= power= prefer= priority= q,qos= reboot reservation= resources= \
    segment= sockets-per-node= spread-job spread-segments stepmgr switches= thread-spec= time-min= \
    tmp= use-min-nodes wckey= x11[=]";

/// Flags, separated by spaces, and their remedy.
const LACKING: &[(&str, &str)] = &[
    (
        "-C --constraint -B --extra-node-info --network --resv-ports --cpu-freq --gpu-freq",
        "give it to sbatch or salloc, or let srun make the step: srun FLAG ... steprun --per-rank ...",
    ),
    (
        "-F --nodefile -r --relative --het-group -Z --no-allocate --external-launcher",
        "name the nodes with -w, or let srun choose: srun --ntasks-per-node=1 FLAG ... steprun ...",
    ),
    ("--wait-for-children", "have the command wait for them, or give them time with --grace"),
    ("--test-only", "use --dry-run"),
    ("--prolog --epilog", "run it before or after steprun, or use --task-prolog and --task-epilog"),
    ("--profile", "use --report, or stepctl usage"),
    (
        "--bcast --bcast-exclude --compress --send-libs",
        "leave it out, or copy the program with sbcast first",
    ),
    ("--container --container-id", "make the container's runtime the command"),
    ("--uid --gid", "a manager names the user in the allocation: see \"Privilege\" in steprun(1)"),
    ("--mem-update --oom-kill-step", "use -K to end the step when a task is killed"),
    ("-T --threads", "leave it out: it tunes srun's messages between nodes"),
    ("--usage", "use --help"),
];

/// The entry of `table` that `flag` is, or is the only one to begin.
fn entry(table: &'static str, flag: &str, ours: &Command) -> Option<Arg> {
    let parse = |entry: &'static str| {
        let (letter, name) = entry.split_once(',').unwrap_or(("", entry));
        let long = name.trim_end_matches(['[', '=', ']']);
        let arg = Arg::new(long).long(long).short(letter.chars().next());
        match &name[long.len()..] {
            "" => arg.action(ArgAction::SetTrue),
            "=" => arg.allow_negative_numbers(true),
            _ => arg.num_args(0..=1).require_equals(true),
        }
    };
    let (all, flag) = (table.split_whitespace().map(parse), flag.split('=').next()?);
    let Some(start) = flag.strip_prefix("--") else {
        return all.into_iter().find(|arg| arg.get_short() == flag.chars().nth(1));
    };
    let begins = |arg: &Arg| arg.get_long().is_some_and(|long| long.starts_with(start));
    let (exact, longer): (Vec<Arg>, _) = all.filter(begins).partition(|arg| arg.get_id() == start);
    let is_clear = longer.len() == 1 && !ours.get_arguments().any(begins);
    exact.into_iter().chain(longer.into_iter().filter(|_| is_clear)).next()
}

/// How to read `flag`, which clap does not know, if it can be left out with no harm.
pub fn ignored(flag: &str, ours: &Command) -> Option<Arg> {
    entry(HARMLESS, flag, ours).or_else(|| var_os("SLURM_JOB_ID").and(entry(OF_A_JOB, flag, ours)))
}

/// In a Slurm job, a flag that no `srun` has by itself may be one of a site's plugin.
pub fn of_site(flag: &str, words: &[OsString], is_near_one_of_ours: bool) -> Option<Refusal> {
    let flag = flag.split('=').next().filter(|flag| flag.starts_with("--"))?;
    let is_known = ["--container-", "--no-container-", "--uenv", "--environment", "--view"];
    let is_likely = !is_near_one_of_ours || is_known.iter().any(|start| flag.starts_with(start));
    var_os("SLURM_JOB_ID").filter(|_| is_likely)?;
    let refusal = Refusal::bad_flag(format!("steprun has no {flag}; if this site's srun has, run"))
        .detail(format!("srun {}", shell_words(words)));
    Some(refusal.remedy(
        "for steprun's bindings too, put `steprun --per-rank` and its flags before the command",
    ))
}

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
    if let Some(arg) = entry(OF_A_JOB, flag, ours) {
        let name = if flag.starts_with("--") { format!("--{}", arg.get_id()) } else { flag.into() };
        return Some(refuse((&name, "it shapes the job, not a step: give it to sbatch or salloc")));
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
