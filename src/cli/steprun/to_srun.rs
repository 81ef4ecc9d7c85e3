//! Passes a step's whole command line to `srun`, for the few steps that only `srun` can lay out.
//!
//! The step is refused instead if a flag would mean something else to `srun`, or if the step has a
//! binding that `srun` could get wrong without saying so.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches};
use steprun_discover::job::is_outside_its_slurm_job;
use steprun_plan::message::{Level, Notice, Refusal};
use steprun_plan::policy::Inherit;

use super::spelling;
use crate::config::Config;
use crate::multinode::outer::variable;
use crate::render::logger::Logger;
use crate::slurm;

/// The flags of steprun that `srun` has too.
const SHARED_FLAGS: &str = "\
    ntasks nodes ntasks-per-node ntasks-per-socket ntasks-per-core ntasks-per-gpu tres-per-task \
    gres gpus gpus-per-node gpus-per-socket gpus-per-task gpu-bind tres-bind gres-flags \
    cpus-per-task cpus-per-gpu threads-per-core hint cpu-bind distribution overcommit mem \
    mem-per-cpu mem-per-gpu mem-bind overlap exact exclusive label output error input open-mode \
    unbuffered pty export chdir multi-prog task-prolog task-epilog time signal kill-on-bad-exit \
    wait mpi nodelist exclude jobid verbose quiet job-name immediate";

/// Words that occur in the bindings which list or count GPUs or CPUs, such as `map_gpu` and `single`.
/// `srun` runs a step even if such a binding does not fit the step.
const UNCHECKED_BINDINGS: [&str; 4] = ["map", "mask", "single", "per_task"];
const BINDING_FLAGS: [&str; 4] = ["gpu-bind", "tres-bind", "cpu-bind", "mem-bind"];

/// Why steprun cannot lay a step out itself.
#[derive(Clone, Copy)]
pub enum Reason {
    Heterogeneous,
    OutsideTheJob,
    RanksOverNodes,
}

impl Reason {
    /// Returns why the command line `words` must be passed on to `srun`, if that can be told
    /// without reading the node's hardware.
    pub fn of(words: &[OsString]) -> Option<Self> {
        variable("SLURM_JOB_ID")?;
        if !slurm::has_srun() {
            return None;
        }
        if words.iter().any(|word| word == ":" || is_het_group(word)) {
            let first = parse_part(words).ok()?;
            let command = first.get_raw("command").unwrap_or_default().collect::<Vec<_>>();
            let flags = &words[..words.len() - command.len()];
            let is_after_dashes = flags.last().is_some_and(|word| word == "--");
            let has_parts = !is_after_dashes && command.iter().any(|word| *word == ":");
            if has_parts || first.contains_id("het-group") {
                return Some(Self::Heterogeneous);
            }
        }
        if !is_outside_its_slurm_job() {
            return None;
        }
        // With `--topology` or `--allocation`, the step is not planned for this shell's Slurm job.
        let matches = parse_part(words).ok()?;
        let is_described = matches.contains_id("topology") || matches.contains_id("allocation");
        (!is_described).then_some(Self::OutsideTheJob)
    }

    fn text(self) -> &'static str {
        match self {
            Self::Heterogeneous => "steprun does not lay out heterogeneous steps",
            Self::OutsideTheJob => "this shell is outside its Slurm job",
            Self::RanksOverNodes => "steprun does not deal ranks over nodes in turn",
        }
    }

    /// Returns the refusal of a step that steprun cannot lay out and cannot pass on to `srun`,
    /// because of the flag or the setting `obstacle`.
    fn refusal(self, obstacle: &str) -> Refusal {
        let cause = format!("{}, and srun does not check or honour {obstacle}", self.text());
        let refusal = Refusal::bad_launcher(cause);
        match self {
            Self::Heterogeneous => refusal
                .detail("to pass a lone colon to the command, put -- before the command")
                .remedy("call srun, with `steprun --per-rank ...` as the command of each part"),
            Self::OutsideTheJob => refusal
                .remedy("go into the job first, with `srun --pty bash`, or run `srun steprun ...`"),
            Self::RanksOverNodes => {
                refusal.remedy("give -m block, or use `srun -m ... steprun --per-rank ...`")
            }
        }
    }
}

fn is_het_group(word: &OsString) -> bool {
    word.as_encoded_bytes().starts_with(b"--het-group")
}

fn parse_part(words: &[OsString]) -> Result<ArgMatches> {
    spelling::parse_with(words, &[Arg::new("het-group").long("het-group")])
}

/// Replaces this process with `srun`, which gets the command line `words`. Refuses the step if `srun`
/// would not do what the words mean. With `--dry-run`, only prints a note.
pub fn pass(words: &[OsString], reason: Reason) -> Result<u8> {
    let mut is_dry_run = false;
    let mut level = Level::Note;
    let is_separator = |word: &OsString| matches!(reason, Reason::Heterogeneous) && word == ":";
    for part in words[1..].split(is_separator) {
        let matches = parse_part(&[&words[..1], part].concat())?;
        if let Some(flag) = flag_not_for_srun(&matches) {
            bail!(reason.refusal(&flag));
        }
        is_dry_run |= matches.get_flag("dry_run");
        if matches.get_flag("quiet") {
            level = Level::Warning;
        }
    }
    if let Some(setting) = setting_not_for_srun()? {
        bail!(reason.refusal(&setting));
    }
    Logger { program: "steprun", level }.say(&Notice::note(format!(
        "{}, so srun runs this step by its own rules for placement, waiting and --mpi",
        reason.text()
    )));
    if is_dry_run {
        return Ok(0);
    }
    Err(Command::new("srun").args(&words[1..]).exec()).context("cannot run srun")
}

/// Returns the first typed flag that `srun` lacks, or whose binding `srun` would accept without
/// checking that it fits the step.
fn flag_not_for_srun(matches: &ArgMatches) -> Option<String> {
    for flag in spelling::command().get_arguments() {
        let id = flag.get_id().as_str();
        let Some(name) = flag.get_long() else { continue };
        if name == "dry-run" || matches.value_source(id) != Some(ValueSource::CommandLine) {
            continue;
        }
        if !SHARED_FLAGS.split_whitespace().any(|shared| shared == name) {
            return Some(format!("--{name}"));
        }
        let Some(value) = matches.get_raw(id).and_then(|mut values| values.next_back()) else {
            continue;
        };
        let value = value.to_string_lossy();
        let is_ours_alone = match name {
            "mpi" => value == "torch",
            // srun has no units for a time, as in `2h`. Its own words, such as `infinite`, have no digit.
            "time" => value.contains(char::is_alphabetic) && value.contains(char::is_numeric),
            "gres" => value.contains(['.', '/', '%']),
            _ => BINDING_FLAGS.contains(&name) && is_unchecked(&value),
        };
        if is_ours_alone {
            return Some(format!("--{name}={value:.80}"));
        }
    }
    None
}

fn is_unchecked(binding: &str) -> bool {
    let binding = binding.to_lowercase();
    UNCHECKED_BINDINGS.iter().any(|kind| binding.contains(kind))
}

/// Returns the first variable or config setting that `srun` would not check or honour if steprun
/// passed the step on to `srun`.
fn setting_not_for_srun() -> Result<Option<String>> {
    // `sbatch --gpus-per-task` exports a `per_task` binding by itself, and that binding always fits.
    for name in ["SLURM_GPU_BIND", "SLURM_TRES_BIND"] {
        let binding = variable(name).unwrap_or_default();
        if is_unchecked(&binding.replace("per_task", "")) {
            return Ok(Some(format!("{name}={binding:.80}")));
        }
    }
    let config = Config::load(None, false)?;
    Ok(if config.gres.inherit != Inherit::All {
        Some("the setting gres.inherit".into())
    } else if config.confine.required {
        Some("the setting confine.required".into())
    } else {
        None
    })
}
