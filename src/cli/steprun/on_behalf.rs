//! A user's own flags, which reach a root steprun in the allocation's `user.args`.

use std::ffi::OsString;

use anyhow::{Context, Result, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};

use super::spelling;
use crate::launch::TaskFlags;
use crate::message::Refusal;
use crate::request::PlacementFlags;
use crate::step::{Options, StepFlags};
use crate::supervise::EndingFlags;

/// Beyond the groups in `is_open_to_users`. A flag that is in neither is the manager's alone.
const ALSO_OPEN: [&str; 7] =
    ["gres_inherit", "bad_binding", "gpu_visible", "gpu_ids", "cpu_unit", "mpi", "command"];

/// The manager's command line with the user's flags added. They may not overrule it.
pub fn merge(words: &[OsString], command: &[OsString], args: &[String]) -> Result<Options> {
    let args: Vec<OsString> = args.iter().map(Into::into).collect();
    let managers = spelling::parse(words)?;
    let users = spelling::parse(&[&words[..1], &args].concat()).context("user.args")?;
    for flag in spelling::command().get_arguments() {
        let id = flag.get_id().as_str();
        let given =
            |matches: &ArgMatches| matches.value_source(id) == Some(ValueSource::CommandLine);
        if given(&users) && (given(&managers) || !is_open_to_users(id)) {
            let name = flag.get_long().map_or("the command".into(), |long| format!("--{long}"));
            bail!(
                Refusal::new(format!("user.args: {name} is the manager's to set"))
                    .remedy("leave it out")
            );
        }
    }
    let flags = &words[..words.len() - command.len()];
    let flags = flags.strip_suffix(&["--".into()]).unwrap_or(flags);
    let mut merged = Options::from_arg_matches(&spelling::parse(&[flags, &args].concat())?)?;
    if !command.is_empty() {
        merged.command = command.to_vec();
    }
    Ok(merged)
}

fn is_open_to_users(id: &str) -> bool {
    let groups = [
        PlacementFlags::augment_args,
        TaskFlags::augment_args,
        EndingFlags::augment_args,
        StepFlags::augment_args,
    ];
    let open = groups.into_iter().fold(Command::new("user"), |command, add| add(command));
    ALSO_OPEN.contains(&id) || open.get_arguments().any(|flag| flag.get_id() == id)
}
