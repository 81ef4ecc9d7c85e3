//! Finds a container runtime behind programs such as `env` and `timeout` on a command line.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// A program that runs a command as the same user, with the same variables and directory.
struct Wrapper {
    program: &'static str,
    /// The wrapper program's options whose value is the next word.
    options_with_values: &'static [&'static str],
    /// How many words come between the wrapper's options and the command, such as the duration of
    /// `timeout`.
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
        while let Some(option) = arguments.first().filter(|word| word.as_bytes().starts_with(b"-"))
        {
            let has_value = self.options_with_values.iter().any(|name| option == name);
            arguments = arguments.get(if has_value { 2 } else { 1 }..)?;
        }
        arguments.get(self.operands..)
    }
}

/// A command line with its leading wrapper programs, such as `env` and `timeout`, taken off.
pub struct Unwrapped<'w> {
    pub command: &'w [OsString],
    /// The variables that the `env` wrappers set, in order.
    pub variables: Vec<(OsString, OsString)>,
}

/// Removes wrapper programs, such as `timeout`, from the start of a command line. Only wrappers
/// whose effect is known are removed, so `sudo` stays, and so does an `env` with options.
pub fn unwrap(words: &[OsString]) -> Unwrapped<'_> {
    let mut command = words;
    let mut variables = Vec::new();
    while let Some((program, mut arguments)) = command.split_first() {
        if is_named(program, "env") {
            while let Some((word, rest)) = arguments.split_first()
                && let Some(assignment) = parse_assignment(word)
            {
                variables.push(assignment);
                arguments = rest;
            }
            command = arguments;
        } else if let Some(wrapper) = WRAPPERS.iter().find(|known| is_named(program, known.program))
            && let Some(inner) = wrapper.command(arguments)
        {
            command = inner;
        } else {
            break;
        }
    }
    Unwrapped { command, variables }
}

/// Parses an argument of `env` that has the form `NAME=VALUE`.
fn parse_assignment(word: &OsStr) -> Option<(OsString, OsString)> {
    let bytes = word.as_bytes();
    if bytes.starts_with(b"-") {
        return None;
    }
    let equals = bytes.iter().position(|&byte| byte == b'=')?;
    Some((
        OsStr::from_bytes(&bytes[..equals]).into(),
        OsStr::from_bytes(&bytes[equals + 1..]).into(),
    ))
}

/// Whether the word names this program, with or without a directory.
pub fn is_named(word: &OsStr, program: &str) -> bool {
    Path::new(word).file_name().is_some_and(|name| name == program)
}
