//! The layout of `steprun -h` and `steprun --help`.
//!
//! `-h` is a text of its own that fits a screen of 24 lines and 80 columns. `--help` has more
//! examples, and then every flag with the help from the flag's doc comment.

use clap::{Arg, ArgAction};

/// The layout of both `steprun -h` and `steprun --help`. Under `-h`, `{all-args}` is empty, as
/// every flag is hidden.
pub const TEMPLATE: &str = "{about}\n\n{before-help}{all-args}";

/// What `steprun -h` prints after the line that says what steprun is.
pub const SHORT: &str = "\
Examples:
  steprun -G1 python train.py                  wait for a free GPU, and use it
  steprun -G1 --pty bash                       get a shell with a GPU
  steprun -G1 --async -J big ./train           run in the background
  steprun -G1 --param lr=0.1,0.01 ./train {lr} run once for each value
  steprun -n4 --gpus-per-task=1 ./mpi-app      run 4 tasks, each on its own GPU

Usage: steprun [OPTIONS] COMMAND [ARGUMENT]...

  -G, --gpus N             Take N GPUs, and wait until they are free
      --gpu-memory SIZE    Take only this much of a GPU's memory, such as 12G
  -n, --ntasks N           Run N copies of the command, which are called tasks
  -c, --cpus-per-task N    Give each task N CPUs
      --mem SIZE           Take this much memory, and limit the tasks to it
  -t, --time TIME          End the tasks after this long, such as 30m or 2h
  -o, --output FILE        Write the tasks' output to a file
  -J, --job-name NAME      Name the step, for stepctl steps, logs and cancel
      --async              Print the step's id, and run it in the background
      --dry-run            Show the CPUs and GPUs of each task, and run nothing

`steprun --help` lists every flag. `stepctl -h` shows how to look at steps.";

/// What `steprun --help` prints before the list of flags.
pub const LONG: &str = "\
Examples:
  Wait for a free GPU, and use it for at most two hours:
    steprun -G1 --time=2h python train.py
  Get a shell with a GPU:
    steprun -G1 --pty bash
  Share a GPU with other small runs:
    steprun --gpu-memory=12G python train.py
  Train in the background, and evaluate if the training succeeds:
    steprun -G1 --async -J big ./train
    steprun -G1 --async --dependency=afterok:big ./evaluate
  Run once for every combination of values, on as many GPUs as are free:
    steprun -G1 --param lr=0.1,0.01 --param seed=1-3 ./train {lr} {seed}
  Run four MPI ranks, each with its own GPU and the cores beside that GPU:
    steprun -n4 --gpus-per-task=1 ./mpi-app

Usage: steprun [OPTIONS] COMMAND [ARGUMENT]...

One run of steprun is a step, and each copy of the command in it is a task. A
step holds the GPUs, CPUs and memory that its flags ask for: no other step is
given them, and the step waits until they are free. In a resource manager's job,
steps share what the job has. With no manager, they share the whole machine.
A flag that Slurm's srun has is written and read as srun does.";

/// The flags that print help or the version. They replace the flags that clap would add, which
/// could not be hidden from `-h`.
pub fn flags() -> [Arg; 3] {
    let flags = [
        Arg::new("short_help")
            .short('h')
            .action(ArgAction::HelpShort)
            .help("Print examples and the most common flags"),
        Arg::new("help").long("help").action(ArgAction::HelpLong).help("Print every flag"),
        Arg::new("version")
            .short('V')
            .long("version")
            .action(ArgAction::Version)
            .help("Print steprun's version"),
    ];
    flags.map(|flag| flag.help_heading("Help"))
}

/// Keeps a flag out of the list that clap makes for `-h`, since [`SHORT`] has its own list.
pub fn hide_from_short_help(flag: Arg) -> Arg {
    flag.hide_short_help(true)
}
