//! Programs such as `env` and `timeout`, which stand before a runtime on a command line.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// A program that runs a command as the same user, with the same variables and directory.
struct Wrapper {
    program: &'static str,
    /// The options whose value is the next word.
    options_with_values: &'static [&'static str],
    /// How many words come between its options and the command.
    operands: usize,
}

const WRAPPERS: [Wrapper; 5] = [
    Wrapper { program: "nice", options_with_values: &["-n", "--adjustment"], operands: 0 },
    Wrapper { program: "nohup", options_with_values: &[], operands: 0 },
    Wrapper { program: "stdbuf", options_with_values: &["-e", "-i", "-o"], operands: 0 },
    Wrapper {
        program: "time",
        options_with_values: &["-f", "-o", "--format", "--output"],
        operands: 0,
    },
    Wrapper {
        program: "timeout",
        options_with_values: &["-k", "-s", "--kill-after", "--signal"],
        operands: 1,
    },
];

impl Wrapper {
    /// Returns the command among the wrapper's arguments.
    fn command<'w>(&self, mut arguments: &'w [OsString]) -> Option<&'w [OsString]> {
        while let Some(option) = arguments.first().filter(|it| it.as_bytes().starts_with(b"-")) {
            let has_value = self.options_with_values.iter().any(|name| option == name);
            arguments = arguments.get(if has_value { 2 } else { 1 }..)?;
        }
        arguments.get(self.operands..)
    }
}

/// A command line with its wrappers taken off.
pub struct Unwrapped<'w> {
    pub command: &'w [OsString],
    /// What `env` sets, in order.
    pub variables: Vec<(OsString, OsString)>,
}

/// Takes off only the wrappers whose effect is known. So `sudo` stays, and an `env` with options.
pub fn unwrap(words: &[OsString]) -> Unwrapped<'_> {
    let mut command = words;
    let mut variables = Vec::new();
    while let Some((program, mut arguments)) = command.split_first() {
        if is_named(program, "env") {
            while let Some((word, rest)) = arguments.split_first()
                && !word.as_bytes().starts_with(b"-")
                && let [name, value] =
                    word.as_bytes().splitn(2, |&byte| byte == b'=').collect::<Vec<_>>()[..]
            {
                variables.push((OsStr::from_bytes(name).into(), OsStr::from_bytes(value).into()));
                arguments = rest;
            }
            command = arguments;
        } else if let Some(wrapper) = WRAPPERS.iter().find(|it| is_named(program, it.program))
            && let Some(inner) = wrapper.command(arguments)
        {
            command = inner;
        } else {
            break;
        }
    }
    Unwrapped { command, variables }
}

/// Whether the word names this program, with or without a directory.
pub fn is_named(word: &OsStr, program: &str) -> bool {
    Path::new(word).file_name().is_some_and(|name| name == program)
}
