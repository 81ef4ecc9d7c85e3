//! The layout of `stepctl -h` and `stepctl --help`, and the examples with which the help starts.

use clap::Command;

/// The help of `stepctl` itself. It has no usage line, so that it fits a screen of 24 lines.
const MAIN_TEMPLATE: &str = "\
{about}

Examples:
  stepctl gpus            see which GPUs are free, and who has the others
  stepctl logs -f train   follow the output of your step that is named train
  stepctl cancel 12       end step 12

Commands:
{subcommands}

`stepctl COMMAND -h` gives a command's examples, and --help all its options.";

const SUBCOMMAND_TEMPLATE: &str = "\
{about}

{before-help}{usage-heading} {usage}

{all-args}";

/// The examples of each subcommand: the words that follow the subcommand, and what they do.
const EXAMPLES: [(&str, &[(&str, &str)]); 13] = [
    ("node", &[("", "draw this machine"), ("--json >node.json", "save it for --topology")]),
    ("job", &[("", "see which CPUs and GPUs this shell has")]),
    ("check", &[("", "check the config"), ("--live", "also launch small steps as a test")]),
    ("steps", &[("", "list the running and waiting steps")]),
    ("gpus", &[("", "see which GPUs are free"), ("--watch", "keep the table up to date")]),
    ("signal", &[("-s USR1 train", "signal your steps that are named train")]),
    ("cancel", &[("12", "end step 12"), ("--user=$USER", "end all your steps")]),
    ("update", &[("12 --top", "let step 12 start before your other steps")]),
    ("wait", &[("12 13", "wait until steps 12 and 13 have ended")]),
    ("logs", &[("-f train", "follow the output of your step named train")]),
    ("rerun", &[("12", "start the command of step 12 again")]),
    ("usage", &[("--since=7d --by-user", "sum up the week for each user")]),
    ("metrics", &[(">steprun.prom", "write a file for Prometheus")]),
];

/// Gives `stepctl`'s command line its help layout, and each subcommand its examples.
pub fn with_examples(stepctl: Command) -> Command {
    stepctl.help_template(MAIN_TEMPLATE).mut_subcommands(|command| {
        let examples = examples_of(command.get_name());
        command.help_template(SUBCOMMAND_TEMPLATE).before_help(examples)
    })
}

fn examples_of(subcommand: &str) -> String {
    let mut text = String::from("Examples:");
    for (_, examples) in EXAMPLES.iter().filter(|(name, _)| *name == subcommand) {
        let width = examples.iter().map(|(words, _)| words.len()).max().unwrap_or(0);
        for (words, purpose) in *examples {
            text += &format!("\n  stepctl {subcommand} {words:width$}   {purpose}");
        }
    }
    text
}
