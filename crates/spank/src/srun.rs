//! What the plugin does in `srun`, as the user, before the step exists.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::options::SrunOptions;
use crate::program::{self, Answer};
use crate::report::{Refused, Reporter, to_stderr};
use crate::settings::Settings;
use crate::{FOR_TASKS, inherit, release};

/// steprun sets this variable when it runs `srun` to start another steprun on each node. Those
/// steprun processes apply the site's rules themselves, so the plugin leaves such a step alone.
const STARTED_BY_STEPRUN: &str = "STEPRUN_SPREAD";

/// The value of `SLURM_STEPRUN` that tells the tasks that nothing has been checked in `srun`. The tasks
/// then check what they can by themselves.
const UNCHECKED: &str = r#"[{"is_unchecked":true}]"#;

/// How many parts of a heterogeneous step have been checked. Slurm calls the hook once for each part.
static EARLIER_PARTS: AtomicUsize = AtomicUsize::new(0);

/// Clears `SLURM_STEPRUN`, so that a value inherited from an outer step does not reach this step's tasks.
pub fn prepare() {
    // SAFETY: `srun` has started no thread yet.
    unsafe { libc::unsetenv(FOR_TASKS.as_ptr()) };
}

/// Applies the site's rules to the step, or to one part of a heterogeneous step. Ends `srun` if
/// the rules refuse the step.
pub fn check(settings: &Settings) {
    if std::env::var_os(STARTED_BY_STEPRUN).is_some() {
        return;
    }
    let options = release::ensure_known().and_then(|()| SrunOptions::find());
    let job = match &options {
        Ok(options) => options.job(),
        Err(_) => std::env::var_os("SLURM_JOB_ID"),
    };
    let reporter = Reporter {
        on_error: settings.on_error,
        job,
        say: to_stderr,
        prints_warnings: &|| true,
        prints_refusal: &|| true,
    };
    if apply_rules(settings, options, &reporter).is_err() {
        std::process::exit(Refused::STATUS);
    }
}

fn apply_rules(
    settings: &Settings,
    options: Result<SrunOptions, String>,
    reporter: &Reporter,
) -> Result<(), Refused> {
    if let Some(word) = &settings.unknown_word {
        reporter.fault(&format!("plugstack.conf gives steprun.so the unknown word {word:?}"))?;
    }
    let options = match options {
        Ok(options) => options,
        Err(cause) => return leave_to_tasks(&cause, reporter),
    };
    let answer = match ask_stepctl(settings, &options) {
        Ok(answer) => answer,
        Err(cause) => return leave_to_tasks(&cause, reporter),
    };
    answer.follow(reporter, |verb, text| match verb {
        "option" => options.set(text),
        "reset-option" => options.reset(text),
        "for-tasks" => {
            tell_tasks(text);
            Ok(())
        }
        _ => Err(program::unknown_directive(verb)),
    })
}

/// Reports why the step cannot be checked in `srun`, and has the tasks check what they can.
fn leave_to_tasks(cause: &str, reporter: &Reporter) -> Result<(), Refused> {
    tell_tasks(UNCHECKED);
    reporter.fault(cause)
}

/// Runs `stepctl` with the step's options as its arguments.
fn ask_stepctl(settings: &Settings, options: &SrunOptions) -> Result<Answer, String> {
    let mut stepctl = program::stepctl(settings, "srun");
    stepctl.arg(format!("part={}", EARLIER_PARTS.fetch_add(1, Ordering::Relaxed)));
    stepctl.args(options.words());
    stepctl.args(inherit::take_mode().map(|mode| format!("--gres-inherit={mode}")));
    Answer::of(stepctl.stdin(Stdio::null()))
}

/// Sets `SLURM_STEPRUN` to `text`. `srun` passes every `SLURM_` variable to the tasks, even under
/// `--export=NONE`.
fn tell_tasks(text: &str) {
    // SAFETY: `srun` has started no thread that reads the environment yet.
    unsafe { std::env::set_var(OsStr::from_bytes(FOR_TASKS.to_bytes()), text) };
}
