//! Advice for the subcommands and flags that users guess from other queues, and `stepctl` lacks.

use clap::error::{ContextKind, ErrorKind};
use steprun_plan::message::Refusal;

/// Subcommands that users guess and `stepctl` lacks. Each row has such names, separated by spaces,
/// and what to run instead.
const SUBCOMMANDS: &[(&str, &str)] = &[
    ("ls list ps queue status", "`stepctl steps` lists the running and waiting steps"),
    ("kill stop rm remove", "`stepctl cancel STEP` ends a step"),
    ("history", "`stepctl usage` lists the steps that have ended"),
    ("follow tail", "`stepctl logs -f STEP` follows a step's output"),
    ("restart retry", "`stepctl rerun STEP` starts a step again"),
    ("add run submit", "`steprun --async -G1 COMMAND` starts a step in the background"),
];

/// Flags that users guess for `stepctl`. Each row has a subcommand, a flag that the subcommand
/// lacks, and what to run instead.
const FLAGS: &[(&str, &str, &str)] = &[
    ("cancel", "--all", "`stepctl cancel --user=$USER` ends all your steps"),
    ("steps", "--me", "`stepctl steps --user=$USER` lists your steps"),
    (
        "update",
        "--time",
        "a time limit cannot be changed; cancel the step, and run `stepctl rerun STEP -- --time=TIME`",
    ),
];

/// Turns an error in `stepctl`'s command line into advice, if the mistake is a common guess.
pub fn explain(error: clap::Error) -> anyhow::Error {
    let refusal = match error.kind() {
        ErrorKind::InvalidSubcommand => for_subcommand(&error),
        ErrorKind::UnknownArgument => for_flag(&error),
        _ => None,
    };
    match refusal {
        Some(refusal) => refusal.into(),
        None => error.into(),
    }
}

fn for_subcommand(error: &clap::Error) -> Option<Refusal> {
    let typed = error.get(ContextKind::InvalidSubcommand)?.to_string();
    let (_, remedy) =
        SUBCOMMANDS.iter().find(|(guesses, _)| guesses.split(' ').any(|guess| guess == typed))?;
    Some(Refusal::bad_flag(format!("there is no `stepctl {typed}`")).remedy(*remedy))
}

fn for_flag(error: &clap::Error) -> Option<Refusal> {
    let typed = error.get(ContextKind::InvalidArg)?.to_string();
    let typed_subcommand = std::env::args_os().nth(1)?;
    let (subcommand, flag, remedy) = FLAGS
        .iter()
        .find(|(subcommand, flag, _)| typed_subcommand == *subcommand && typed == *flag)?;
    Some(Refusal::bad_flag(format!("`stepctl {subcommand}` has no {flag}")).remedy(*remedy))
}
