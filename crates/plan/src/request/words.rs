//! Parses the numbers and keywords that several flags share.

use crate::limits::{MAX_CPUS, MAX_TASKS};

/// Parses a whole number from 0 to `limit`. As in srun, a `k` after the number multiplies it by
/// 1,024. `noun` says what is counted, for the error message.
pub fn number(text: &str, noun: &str, limit: usize) -> Result<usize, String> {
    let (digits, factor) = match text.strip_suffix(['k', 'K']) {
        Some(digits) => (digits, 1024),
        None => (text, 1),
    };
    if !is_decimal(digits) {
        return Err(format!("\"{text}\" is not a number of {noun}"));
    }
    match digits.parse::<usize>().ok().and_then(|number| number.checked_mul(factor)) {
        Some(number) if number <= limit => Ok(number),
        _ => Err(format!("the limit is {limit} {noun}")),
    }
}

/// Parses a whole number from 1 to `limit`. `noun` says what is counted, for the error message.
pub fn count(text: &str, noun: &str, limit: usize) -> Result<usize, String> {
    match number(text, noun, limit)? {
        0 => Err(format!("the number of {noun} must be at least 1")),
        count => Ok(count),
    }
}

pub fn task_count(text: &str) -> Result<usize, String> {
    count(text, "tasks", MAX_TASKS)
}

pub fn cpu_count(text: &str) -> Result<usize, String> {
    count(text, "CPUs", MAX_CPUS)
}

/// Parses the value of `--nodes`. A range is accepted only if both its ends are the same.
pub fn node_count(text: &str) -> Result<usize, String> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    let least = count(least, "nodes", MAX_TASKS)?;
    if least != count(most, "nodes", MAX_TASKS)? {
        return Err("a step needs an exact number of nodes, not a range".into());
    }
    Ok(least)
}

pub fn is_decimal(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The words of a `--*-bind` flag's value: `TYPE[:ARGUMENT]`, with modifiers such as `verbose`
/// before or after it.
pub struct BindingWords<'a> {
    pub verbose: bool,
    pub prefer: bool,
    /// The type of binding in a `--*-bind` flag's value, such as `map_cpu`, in lower case. It is
    /// empty if the value has only modifiers such as `verbose`.
    pub kind: String,
    pub argument: Option<&'a str>,
}

impl<'a> BindingWords<'a> {
    pub fn split(text: &'a str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("the binding is empty".into());
        }
        let mut binding =
            Self { verbose: false, prefer: false, kind: String::new(), argument: None };
        let mut rest = text;
        loop {
            let (first, after) = rest.split_once(',').unwrap_or((rest, ""));
            let (before, last) = rest.rsplit_once(',').unwrap_or(("", rest));
            if binding.take_modifier(first) {
                rest = after;
            } else if binding.take_modifier(last) {
                rest = before;
            } else {
                break;
            }
        }
        let mut parts = rest.splitn(2, [':', '=']);
        binding.kind = parts.next().unwrap_or_default().trim().to_ascii_lowercase();
        binding.argument = parts.next();
        Ok(binding)
    }

    /// Applies one `word` of a `--*-bind` flag's value if it is the modifier `verbose`, `quiet` or
    /// `prefer`, and returns whether it was a modifier.
    fn take_modifier(&mut self, word: &str) -> bool {
        match word.trim().to_ascii_lowercase().as_str() {
            "v" | "verbose" => self.verbose = true,
            "q" | "quiet" => self.verbose = false,
            "p" | "prefer" => self.prefer = true,
            _ => return false,
        }
        true
    }
}
