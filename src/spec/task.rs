//! The flags that say what the tasks run, and where their input and output go.

use std::ffi::OsString;
use std::path::PathBuf;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Tasks' input, output and environment")]
pub struct TaskFlags {
    /// Put the task's rank, and in a sweep the item, before each line of output
    #[arg(short, long)]
    pub label: bool,
    /// Send the tasks' standard output to a file, in whose name %t is the task's rank, %j the job's
    /// id and %s the step's id; or show the output of all tasks, of none, or of one rank
    #[arg(short, long, value_name = "WHERE")]
    pub output: Option<OsString>,
    /// Send the tasks' standard error to a file, or show it for all tasks, for none, or for one
    /// rank [default: wherever standard output goes]
    #[arg(short, long, value_name = "WHERE")]
    pub error: Option<OsString>,
    /// Give steprun's standard input to all tasks, to none, or to one rank; or name a file for the
    /// tasks to read
    #[arg(short, long, value_name = "WHERE")]
    pub input: Option<OsString>,
    /// Say whether to append to or truncate an --output or --error file that already exists
    #[arg(long, value_name = "MODE")]
    pub open_mode: Option<OpenMode>,
    /// Give the tasks a pseudo-terminal to write to, so that they do not buffer their output
    #[arg(short, long)]
    pub unbuffered: bool,
    /// Run task 0 interactively on a terminal of its own, as for a shell; the other tasks get
    /// /dev/null
    #[arg(long, conflicts_with_all = ["label", "output", "error", "input"])]
    pub pty: bool,
    /// Choose the environment variables that the tasks get: ALL, NONE, or a list of the form
    /// [ALL,]NAME[=VALUE],...
    #[arg(long, value_name = "LIST")]
    pub export: Option<OsString>,
    /// Run the tasks in this directory
    #[arg(short = 'D', long, value_name = "DIR")]
    pub chdir: Option<PathBuf>,
    /// Read COMMAND as the name of a file that gives a program for each task's rank
    #[arg(long)]
    pub multi_prog: bool,
    /// Run this program once for each task, on that task's CPUs and GPUs, before any task starts
    #[arg(long, value_name = "PROGRAM")]
    pub task_prolog: Option<OsString>,
    /// Run this program once for each task, on that task's CPUs and GPUs, after all the tasks have
    /// ended
    #[arg(long, value_name = "PROGRAM")]
    pub task_epilog: Option<OsString>,
}

/// What to do with an output file that exists already.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum OpenMode {
    #[value(alias = "a")]
    Append,
    #[default]
    #[value(alias = "t")]
    Truncate,
    /// Move the file's old contents to `NAME.try1`. This is for a sweep's item that has run before.
    #[value(skip)]
    KeepBeside,
}
