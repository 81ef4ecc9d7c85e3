//! The flags of `srun` that steprun does not have: which are ignored, and what to advise for the rest.

use std::env::var_os;
use std::ffi::OsString;

use clap::{Arg, ArgAction, Command};
use steprun_plan::message::Refusal;

use self::Remedy::{Anywhere, WithSlurm};
use crate::exec::launch::program::Program;
use crate::render::shell_words;

/// The flags of `srun` that steprun accepts and ignores. An entry is an optional letter and a comma, the
/// long name, and then `=` if the flag takes a value or `[=]` if the value is optional.
const HARMLESS: &str = "comment= E,preserve-env propagate[=] whole X,disable-status \
    quit-on-interrupt k,no-kill[=] msg-timeout= treewidth= slurmd-debug= acctg-freq=";

/// The flags of `srun` that shape a new job, each written as in `A,account=`. Inside a job `srun`
/// ignores them, and so does steprun.
const OF_A_JOB: &str = "A,account= b,begin= bb= bbf= M,clusters= cluster-constraint= \
    consolidate-segments contiguous cores-per-socket= S,core-spec= deadline= delay-boot= \
    extra= H,hold L,licenses= mail-type= mail-user= mcs-label= mincpus= nice[=] \
    s,oversubscribe p,partition= power= prefer= priority= q,qos= reboot reservation= resources= \
    segment= sockets-per-node= spread-job spread-segments stepmgr switches= thread-spec= time-min= \
    tmp= use-min-nodes wckey= x11[=]";

/// What to do instead of giving a flag that steprun refuses.
#[derive(Clone, Copy)]
enum Remedy {
    Anywhere(&'static str),
    /// Advice that is of use only in a Slurm cluster. `FLAG` in the text stands for the refused flag.
    WithSlurm(&'static str),
}

/// The flags of `srun` that steprun refuses. Each row has flags, separated by spaces, and their remedy.
const LACKING: &[(&str, Remedy)] = &[
    (
        "-C --constraint -B --extra-node-info --network --resv-ports --cpu-freq --gpu-freq",
        WithSlurm(
            "give it to sbatch or salloc, or let srun make the step: srun FLAG ... steprun --per-rank ...",
        ),
    ),
    (
        "-F --nodefile -r --relative --het-group -Z --no-allocate --external-launcher",
        WithSlurm(
            "name the nodes with -w, or let srun choose: srun --ntasks-per-node=1 FLAG ... steprun ...",
        ),
    ),
    (
        "--wait-for-children",
        Anywhere("have the command wait for them, or give them time with --grace"),
    ),
    ("--test-only", Anywhere("use --dry-run")),
    (
        "--prolog --epilog",
        Anywhere("run it before or after steprun, or use --task-prolog and --task-epilog"),
    ),
    ("--profile", Anywhere("use --report, or stepctl usage")),
    (
        "--bcast --bcast-exclude --compress --send-libs",
        WithSlurm("leave it out, or copy the program with sbcast first"),
    ),
    ("--container --container-id", Anywhere("make the container's runtime the command")),
    (
        "--uid --gid",
        Anywhere("a manager names the user in the allocation: see \"Privilege\" in steprun(1)"),
    ),
    ("--mem-update --oom-kill-step", Anywhere("use -K to end the step when a task is killed")),
    ("-T --threads", Anywhere("leave it out: it tunes srun's messages between nodes")),
    ("--usage", Anywhere("use --help")),
];

/// Flags that users guess from other programs. Each row has flags, separated by spaces, and the remedy.
const GUESSED: &[(&str, &str)] = &[
    ("-g --ngpus --num-gpus", "for a number of GPUs, write -G1 or --gpus=1"),
    ("--gpu", "for a number of GPUs, write -G1 or --gpus=1; --help has --gpu-bind and the rest"),
    ("--name", "to name the step, write -J NAME"),
    ("--detach --background --bg", "to run the step in the background, write --async"),
    ("--after --depends-on", "to run after another step, write --dependency=afterok:STEP"),
];

/// Looks a typed `flag` up in `table`, a list of `srun`'s flags. A long flag may be typed in full
/// or shortened to an unambiguous beginning.
fn find_in(table: &'static str, flag: &str, ours: &Command) -> Option<Arg> {
    let mut all = table.split_whitespace().map(parse_entry);
    let flag = flag.split('=').next()?;
    let Some(start) = flag.strip_prefix("--") else {
        return all.find(|arg| arg.get_short() == flag.chars().nth(1));
    };
    let mut candidates: Vec<Arg> = all.filter(|arg| begins_with(arg, start)).collect();
    if let Some(exact) = candidates.iter().find(|arg| arg.get_id() == start) {
        return Some(exact.clone());
    }
    let could_be_ours = ours.get_arguments().any(|arg| begins_with(arg, start));
    if candidates.len() == 1 && !could_be_ours { candidates.pop() } else { None }
}

/// Turns an entry in the lists of `srun`'s flags that steprun ignores, such as `k,no-kill[=]`, into
/// a flag for clap.
fn parse_entry(entry: &'static str) -> Arg {
    let (letter, name) = entry.split_once(',').unwrap_or(("", entry));
    let long = name.trim_end_matches(['[', '=', ']']);
    let arg = Arg::new(long).long(long).short(letter.chars().next());
    match &name[long.len()..] {
        "" => arg.action(ArgAction::SetTrue),
        "=" => arg.allow_negative_numbers(true),
        _ => arg.num_args(0..=1).require_equals(true),
    }
}

fn begins_with(arg: &Arg, start: &str) -> bool {
    arg.get_long().is_some_and(|long| long.starts_with(start))
}

/// If `flag` is one of `srun`'s that steprun may ignore, returns the definition that lets clap skip it.
pub fn ignored(flag: &str, ours: &Command) -> Option<Arg> {
    let harmless = find_in(HARMLESS, flag, ours);
    if harmless.is_none() && var_os("SLURM_JOB_ID").is_some() {
        return find_in(OF_A_JOB, flag, ours);
    }
    harmless
}

/// In a Slurm job, a flag that neither steprun nor plain `srun` has may come from a site's Slurm plugin,
/// such as Pyxis. Returns a refusal that shows how to use such a flag.
pub fn of_site(flag: &str, words: &[OsString], is_near_one_of_ours: bool) -> Option<Refusal> {
    let flag = flag.split('=').next().filter(|flag| flag.starts_with("--"))?;
    let is_known = ["--container-", "--no-container-", "--uenv", "--environment", "--view"];
    let is_likely = !is_near_one_of_ours || is_known.iter().any(|start| flag.starts_with(start));
    if !is_likely || var_os("SLURM_JOB_ID").is_none() {
        return None;
    }
    let refusal = Refusal::bad_flag(format!("steprun has no {flag}; if this site's srun has, run"))
        .detail(format!("srun {}", shell_words(words)));
    Some(refusal.remedy(
        "for steprun's bindings too, put `steprun --per-rank` and its flags before the command",
    ))
}

/// Explains a `flag` that clap does not know, if it is one of `srun`'s, or one of steprun's that is
/// misspelt or shortened too far.
pub fn refusal(flag: &str, ours: &Command) -> Option<Refusal> {
    let flag = flag.split('=').next()?;
    if let Some((name, remedy)) = lacking_flags().find(|(name, _)| *name == flag) {
        return Some(refuse_lacking(name, remedy));
    }
    for (guesses, remedy) in GUESSED {
        if guesses.split_whitespace().any(|guess| guess == flag) {
            return Some(Refusal::bad_flag(format!("there is no {flag}")).remedy(*remedy));
        }
    }
    if let Some(arg) = find_in(OF_A_JOB, flag, ours) {
        let name = if flag.starts_with("--") { format!("--{}", arg.get_id()) } else { flag.into() };
        return Some(refuse_lacking(
            &name,
            WithSlurm("it shapes the job, not a step: give it to sbatch or salloc"),
        ));
    }

    let start = flag.strip_prefix("--")?;
    let dashed = start.replace('_', "-");
    if dashed != start && ours.get_arguments().any(|arg| arg.get_long() == Some(&dashed)) {
        let refusal = Refusal::bad_flag(format!("there is no {flag}"));
        return Some(refusal.remedy(format!("write --{dashed}")));
    }
    let candidates =
        ours.get_arguments().filter(|arg| !arg.is_hide_set() && begins_with(arg, start));
    let meanings: Vec<String> =
        candidates.filter_map(Arg::get_long).map(|long| format!("--{long}")).collect();
    if meanings.is_empty() {
        let (name, remedy) = lacking_flags().find(|(name, _)| name.starts_with(flag))?;
        return Some(refuse_lacking(name, remedy));
    }
    let refusal = Refusal::bad_flag(format!("{flag} is too short to tell"));
    Some(refusal.remedy(format!("write {}", meanings.join(" or "))))
}

/// Returns each flag of `srun` that steprun refuses, with advice on what to do instead.
fn lacking_flags() -> impl Iterator<Item = (&'static str, Remedy)> {
    LACKING.iter().flat_map(|(flags, remedy)| flags.split_whitespace().map(|name| (name, *remedy)))
}

fn refuse_lacking(name: &str, remedy: Remedy) -> Refusal {
    let refusal = Refusal::bad_flag(format!("steprun does not have srun's {name}"));
    match remedy {
        Anywhere(advice) => refusal.remedy(advice),
        WithSlurm(advice) if has_slurm() => refusal.remedy(advice.replace("FLAG", name)),
        WithSlurm(_) => {
            refusal.remedy("leave it out: it is for a Slurm cluster, and this machine is in none")
        }
    }
}

fn has_slurm() -> bool {
    var_os("SLURM_JOB_ID").is_some()
        || Program::find(&["sbatch".into()], var_os("PATH").as_deref()).is_ok()
}

pub fn refuse_threads(_: &str) -> Result<String, &'static str> {
    Err("steprun does not have srun's --threads\nfor a core's threads, use --threads-per-core")
}
