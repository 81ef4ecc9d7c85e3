//! Notes on a step that is valid as it is written, but is probably not what its user meant.

use std::io::{self, IsTerminal};

use steprun_plan::message::{Notice, printable};

use crate::spec::StepSpec;

/// Returns a note on the step's command, if the command shows a newcomer's mistake.
pub fn note(spec: &StepSpec) -> Option<Notice> {
    let last_word = spec.command.last()?.to_str()?;
    if spec.command.len() > 1 && is_gpu_flag(last_word) {
        return Some(Notice::note(format!(
            "{} comes after the command, so it is passed to the command; \
             steprun's own flags go before the command",
            printable(last_word)
        )));
    }
    let is_bare_shell =
        spec.command.len() == 1 && ["bash", "zsh", "fish", "sh"].contains(&last_word);
    if is_bare_shell && !spec.task.pty && !spec.sweep.detach && io::stdin().is_terminal() {
        return Some(Notice::note(format!(
            "for an interactive shell with a prompt, put --pty before {last_word}"
        )));
    }
    None
}

/// Whether `word` is one of the usual ways to ask steprun for GPUs, such as `-G1` or `--gres=gpu:1`.
fn is_gpu_flag(word: &str) -> bool {
    let is_count = word.strip_prefix("-G").is_some_and(|count| count.parse::<u32>().is_ok());
    is_count || word.starts_with("--gres=gpu")
}
