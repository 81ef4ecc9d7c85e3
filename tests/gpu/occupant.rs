//! Runs a program that keeps a GPU in use for as long as a test needs it to.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use support::{Outcome, Site};

use crate::cards::Card;

/// The exit status of the program `graphics` on a machine without EGL.
const NO_EGL: i32 = 77;

/// A running program that uses a card. The program ends when its standard input is closed, which
/// dropping this value does.
pub struct Occupant(Child);

impl Occupant {
    /// Starts `command`, and waits until it has printed `ready`.
    fn try_start(command: &mut Command) -> Result<Self, Outcome> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        if line == "ready\n" {
            return Ok(Self(child));
        }
        Err(child.wait_with_output().unwrap().into())
    }

    /// Starts a command that runs the test program `probe hold`, and waits until that program is
    /// using its GPU.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        Self::try_start(command).unwrap()
    }

    /// Starts a CUDA program on the card, outside steprun.
    #[track_caller]
    pub fn computing(site: &Site, card: &Card) -> Self {
        Self::start(site.command("probe").arg("hold").env("CUDA_VISIBLE_DEVICES", &card.uuid))
    }

    /// Starts an OpenGL program on the card, outside steprun. The error says why this machine
    /// cannot run one.
    pub fn drawing(site: &Site, card: &Card, mebibytes: usize) -> Result<Self, String> {
        let mut graphics = site.command("graphics");
        graphics.arg(&card.uuid).arg(mebibytes.to_string());
        graphics.envs(std::env::vars().filter(|(name, _)| name.starts_with("__EGL_")));
        Self::try_start(&mut graphics).map_err(|outcome| outcome.exits(NO_EGL).stderr.trim().into())
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Occupant {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = self.0.wait();
    }
}
