//! Parses a command line that starts a container, far enough to change its options.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use steprun_plan::node::visibility::SELECTORS;

use super::runtimes::{ContainerRuntime, Syntax};
use super::variables::NVIDIA_RUNTIME;
use super::wrappers::{self, Unwrapped};

/// One option of the container runtime, such as `--gpus all`.
#[derive(Clone)]
pub struct Flag {
    /// The option's name with its dashes, such as `-e` or `--env`.
    pub name: String,
    /// The option's value. A switch has one only when it is written like `--rm=false`.
    pub value: Option<OsString>,
}

impl Flag {
    pub fn new(name: &str, value: impl Into<OsString>) -> Self {
        Self { name: name.into(), value: Some(value.into()) }
    }

    /// Whether the option has one of these names.
    pub fn is(&self, names: &[&str]) -> bool {
        names.contains(&self.name.as_str())
    }

    /// Returns the option's value as text. Bytes that are not UTF-8 are replaced, so do not pass
    /// the result on to the runtime.
    pub fn text(&self) -> String {
        self.value.as_deref().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Whether this option, a switch such as `--rm`, is on. It is off only if its value is one of
    /// the spellings of false that Go's flag parser accepts.
    pub fn is_on(&self) -> bool {
        !["0", "f", "F", "false", "False", "FALSE"].contains(&self.text().as_str())
    }

    /// Returns the option as one word, `NAME` or `NAME=VALUE`.
    fn word(&self) -> OsString {
        let mut word = OsString::from(&self.name);
        if let Some(value) = &self.value {
            word.push("=");
            word.push(value);
        }
        word
    }
}

impl std::fmt::Display for Flag {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.word().display().fmt(f)
    }
}

/// A command line that starts a container, in its parts: `WRAPPER... CLIENT... SUBCOMMAND FLAG...
/// IMAGE ARGUMENT...`.
pub struct CommandLine {
    pub syntax: &'static Syntax,
    /// The words before the container runtime's name, such as `timeout 60`.
    pub wrappers: Vec<OsString>,
    /// The variables that an `env` before the container runtime's name on the command line sets.
    pub variables: Vec<(OsString, OsString)>,
    /// The container runtime's program, and the words of the options before the subcommand.
    client: Vec<OsString>,
    /// The parsed options that stand between `docker` or `podman` and its subcommand.
    client_flags: Vec<Flag>,
    subcommand: &'static [&'static str],
    /// The options after the subcommand, which describe the container.
    pub flags: Vec<Flag>,
    /// The container's image, and the command to run in it.
    rest: Vec<OsString>,
}

impl CommandLine {
    /// Parses a command line such as `docker run ...`. Returns `None` if the command starts no
    /// container, or if its runtime needs no options changed.
    pub fn parse(all_words: &[OsString]) -> Option<Self> {
        let Unwrapped { command: words, variables } = wrappers::unwrap(all_words);
        let wrappers = all_words[..all_words.len() - words.len()].to_vec();
        let syntax = ContainerRuntime::of(words.first()?)?.syntax.as_ref()?;
        let (client_flags, after_client) = read_flags(syntax, &words[1..])?;
        let client = words[..words.len() - after_client.len()].to_vec();
        let subcommand = syntax.subcommands.iter().find(|subcommand| {
            after_client.get(..subcommand.len()).is_some_and(|given| given == **subcommand)
        })?;
        let (mut flags, rest) = read_flags(syntax, &after_client[subcommand.len()..])?;
        if rest.is_empty() || flags.iter().any(|flag| flag.is(&["--help"])) {
            return None;
        }
        spell_out_gpu_variables(&mut flags, &variables);
        let rest = rest.to_vec();
        Some(Self { syntax, wrappers, variables, client, client_flags, subcommand, flags, rest })
    }

    /// Returns the last option with one of these names that configures the `docker` or `podman`
    /// program itself, not the container.
    pub fn client_option(&self, names: &[&str]) -> Option<&Flag> {
        let store = self.flags.iter().filter(|flag| flag.is(self.syntax.store_options));
        self.client_flags.iter().chain(store).rfind(|flag| flag.is(names))
    }

    /// Returns the container runtime's program as the user wrote it, for messages.
    pub fn program(&self) -> String {
        self.client[0].to_string_lossy().into_owned()
    }

    /// Returns the container runtime's program and options with which to send another command, such
    /// as `ps`, to the same daemon or container store.
    pub fn client(&self) -> Vec<OsString> {
        let mut words = self.client.clone();
        // Podman's storage options may stand before any subcommand. Docker's `--storage-opt` means
        // something else, and may not.
        if !self.program().ends_with("docker") {
            let store = self.flags.iter().filter(|flag| flag.is(self.syntax.store_options));
            words.extend(store.map(Flag::word));
        }
        words
    }

    /// Whether the last of the switches with one of these names is on.
    pub fn has_switch(&self, names: &[&str]) -> bool {
        self.flags.iter().rfind(|flag| flag.is(names)).is_some_and(Flag::is_on)
    }

    /// Returns the whole command line, with `flags` in place of the options after the subcommand.
    pub fn with_flags(&self, flags: &[Flag]) -> Vec<OsString> {
        let mut words = [&self.wrappers[..], &self.client].concat();
        words.extend(self.subcommand.iter().map(OsString::from));
        for flag in flags {
            match &flag.value {
                Some(value) if !flag.is(self.syntax.switches) => {
                    words.extend([flag.name.clone().into(), value.clone()]);
                }
                _ => words.push(flag.word()),
            }
        }
        words.extend_from_slice(&self.rest);
        words
    }
}

/// Turns `env NAME=VALUE docker run -e NAME` into `-e NAME=VALUE` if the variable chooses GPUs, so that
/// the value is checked like any that the user gives.
fn spell_out_gpu_variables(flags: &mut [Flag], variables: &[(OsString, OsString)]) {
    for flag in flags.iter_mut().filter(|flag| flag.is(&["-e", "--env"])) {
        let name = flag.text();
        if (name == NVIDIA_RUNTIME || SELECTORS.contains(&name.as_str()))
            && let Some((_, value)) = variables.iter().rfind(|(other, _)| *other == *name)
        {
            flag.value = Some(format!("{name}={}", value.display()).into());
        }
    }
}

/// Returns the options at the start of `words`, and the words after them. Returns `None` if an
/// option lacks its value; the runtime will report that itself.
fn read_flags<'w>(
    syntax: &Syntax,
    mut words: &'w [OsString],
) -> Option<(Vec<Flag>, &'w [OsString])> {
    let mut flags = Vec::new();
    while let Some((word, rest)) = words.split_first() {
        match word.as_bytes() {
            [b'-', b'-', _, ..] => flags.push(long_flag(word.as_bytes())),
            [b'-', letter, ..] if *letter != b'-' => {
                flags.extend(short_flags(syntax, &word.as_bytes()[1..]));
            }
            _ => break,
        }
        words = rest;
        let last = flags.last_mut()?;
        if last.value.is_none() && !last.is(syntax.switches) {
            let (value, rest) = words.split_first()?;
            last.value = Some(value.clone());
            words = rest;
        }
    }
    Some((flags, words))
}

/// Parses a word such as `--rm` or `--gpus=all`.
fn long_flag(word: &[u8]) -> Flag {
    let mut halves = word.splitn(2, |&byte| byte == b'=');
    let name = String::from_utf8_lossy(halves.next().unwrap_or_default()).into_owned();
    Flag { name, value: halves.next().map(|value| OsStr::from_bytes(value).into()) }
}

/// Parses a group of short options such as `-it`, `-m1g` or `-ite=NAME`. `letters` is the word
/// without its dash.
fn short_flags(syntax: &Syntax, mut letters: &[u8]) -> Vec<Flag> {
    let mut flags = Vec::new();
    while let Some((&letter, rest)) = letters.split_first() {
        let name = format!("-{}", char::from(letter));
        let is_switch = syntax.switches.contains(&name.as_str());
        if rest.starts_with(b"=") || !is_switch && !rest.is_empty() {
            let value = rest.strip_prefix(b"=").unwrap_or(rest);
            flags.push(Flag::new(&name, OsStr::from_bytes(value)));
            break;
        }
        flags.push(Flag { name, value: None });
        letters = rest;
    }
    flags
}
