//! Runs a program to its end, and asserts on its status and output.

use std::process::{Command, Output};

/// How a program ended, and what it printed. The assertions return the value, so that they chain.
#[derive(Debug)]
pub struct Outcome {
    /// The exit status, or `None` if a signal ended the program.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Adds `.run()` to `Command`.
pub trait Run {
    fn run(&mut self) -> Outcome;
}

impl Run for Command {
    fn run(&mut self) -> Outcome {
        self.output().unwrap().into()
    }
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        Self {
            status: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

/// Whether `phrase` is specific enough for a test to recognise a message by. A single character is
/// not, and neither are words that most of steprun's messages have.
fn is_telling(phrase: &str) -> bool {
    const COMMON: [&str; 11] =
        ["", "steprun", "stepctl", "error", "warning", "gpu", "cpu", "node", "job", "step", "task"];
    let mut words = phrase.split([' ', ':']);
    phrase.len() > 1
        && !words.all(|word| COMMON.contains(&word.to_lowercase().trim_end_matches('s')))
}

impl Outcome {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0)
    }

    /// Asserts that standard error has each of `phrases`.
    #[track_caller]
    pub fn says(self, phrases: &[&str]) -> Self {
        assert!(phrases.iter().any(|it| is_telling(it)), "{phrases:?} would fit most messages");
        for phrase in phrases {
            assert!(self.stderr.contains(phrase), "no {phrase:?} in {self:#?}");
        }
        self
    }

    /// Asserts that steprun refused: status 125, no output from a task, and an error message with
    /// each of `phrases`.
    #[track_caller]
    #[allow(clippy::wrong_self_convention, reason = "assertions chain")]
    pub fn is_refused(self, phrases: &[&str]) -> Self {
        assert_eq!(self.stdout, "", "{self:#?}");
        assert!(self.stderr.contains(": error: "), "{self:#?}");
        self.exits(125).says(phrases)
    }

    /// Asserts that the program succeeded and printed exactly these lines, in any order.
    #[track_caller]
    pub fn prints(self, lines: &[&str]) -> Self {
        let mut expected = lines.to_vec();
        expected.sort_unstable();
        assert_eq!(self.sorted_lines(), expected, "{self:#?}");
        self.succeeds()
    }

    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<&str> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }

    /// Asserts that the program succeeded, and parses its standard output.
    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.succeeds().stdout).unwrap()
    }
}
