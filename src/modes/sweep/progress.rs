//! A sweep's progress bar, which has the terminal's last row while the items' output scrolls above.

use std::io::{self, IsTerminal, Write};

use nix::unistd::{getpgrp, tcgetpgrp};
use steprun_ledger::SweepProgress;
use steprun_sys::terminal::window_size;

use crate::render::steps::sweep_text;

const BAR_WIDTH: usize = 20;

// The VT100 control sequences that a sweep's progress bar is drawn with.
const SAVE_CURSOR: &str = "\x1b7";
const RESTORE_CURSOR: &str = "\x1b8";
const DOWN_OR_SCROLL: &str = "\x1bD";
const CURSOR_UP: &str = "\x1b[A";
const ERASE_LINE: &str = "\x1b[K";
const SCROLL_ALL_ROWS: &str = "\x1b[r";

/// The progress bar on standard error. Dropping the bar gives the terminal its last row back.
pub struct ProgressBar {
    is_wanted: bool,
    /// The number of the terminal's last row, while the sweep's progress bar is shown there.
    shown_in_row: Option<u16>,
}

impl ProgressBar {
    pub fn new(is_quiet: bool) -> Self {
        let can_draw = std::env::var("TERM").is_ok_and(|kind| kind != "dumb");
        Self { is_wanted: !is_quiet && can_draw && io::stderr().is_terminal(), shown_in_row: None }
    }

    /// Whether standard error is a terminal on which the user wants to see a sweep's progress bar.
    pub fn is_wanted(&self) -> bool {
        self.is_wanted
    }

    /// Draws a sweep's progress bar, or removes it if the sweep is no longer the terminal's
    /// foreground job.
    pub fn draw(&mut self, progress: &SweepProgress, running: usize, seconds: u64) {
        if !self.is_wanted || tcgetpgrp(io::stderr()) != Ok(getpgrp()) {
            return self.clear();
        }
        let size = match window_size(io::stderr()) {
            Ok(size) if size.ws_row > 2 => size,
            _ => return self.clear(),
        };
        let last_row = size.ws_row;
        if self.shown_in_row != Some(last_row) {
            let scroll_upper_rows = format!("\x1b[1;{}r", last_row - 1);
            write(&[DOWN_OR_SCROLL, SAVE_CURSOR, &scroll_upper_rows, RESTORE_CURSOR, CURSOR_UP]);
            self.shown_in_row = Some(last_row);
        }
        let filled = BAR_WIDTH * (progress.done + progress.failed) / progress.items.max(1);
        let counts = sweep_text(progress, running, seconds);
        let line = format!("[{:BAR_WIDTH$}] {counts}", "#".repeat(filled));
        let line = format!("{line:.width$}", width = usize::from(size.ws_col));
        write(&[SAVE_CURSOR, &go_to_row(last_row), ERASE_LINE, &line, RESTORE_CURSOR]);
    }

    pub fn clear(&mut self) {
        if let Some(row) = self.shown_in_row.take() {
            write(&[SAVE_CURSOR, SCROLL_ALL_ROWS, &go_to_row(row), ERASE_LINE, RESTORE_CURSOR]);
        }
    }
}

impl Drop for ProgressBar {
    fn drop(&mut self) {
        self.clear();
    }
}

fn go_to_row(row: u16) -> String {
    format!("\x1b[{row};1H")
}

/// Writes the pieces of a sweep's progress bar in one system call, so that no output of the sweep's
/// items comes between them.
fn write(pieces: &[&str]) {
    let _ = io::stderr().write_all(pieces.concat().as_bytes());
}
