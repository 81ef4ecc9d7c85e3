//! Keeps a step running while the test does something beside it.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, Stdio};

/// A step that has started. Dropping this value closes the step's input and waits for the step to
/// end.
pub struct Running {
    child: Child,
    output: BufReader<ChildStdout>,
    pub first_line: String,
}

impl Running {
    /// Starts a steprun command and waits for its first line of output. The step's task must print
    /// that line and then read its standard input to the end, which keeps the step running.
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        let mut line = String::new();
        assert!(output.read_line(&mut line).unwrap() > 0, "the step did not start");
        Self { child, output, first_line: line.trim_end().to_owned() }
    }

    /// Closes the step's input, asserts that the step succeeds, and returns its output after the
    /// first line.
    pub fn finish(mut self) -> String {
        drop(self.child.stdin.take());
        let rest = io::read_to_string(&mut self.output).unwrap();
        assert!(self.child.wait().unwrap().success());
        rest.trim_end().to_owned()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
