//! Steps that run side by side.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, Stdio};

/// A step that has started, and runs until this is dropped.
pub struct Running {
    child: Child,
    output: BufReader<ChildStdout>,
    pub first_line: String,
}

impl Running {
    /// The step must print a line, and then read its standard input.
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        let mut line = String::new();
        assert!(output.read_line(&mut line).unwrap() > 0, "the step did not start");
        Self { child, output, first_line: line.trim_end().to_owned() }
    }

    /// Ends its input, and returns the rest of its output.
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
