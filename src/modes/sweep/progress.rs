//! A sweep's progress bar. It has the terminal's last row, and the items' output scrolls above that.

use std::io::{self, IsTerminal, Write};

use nix::unistd::{getpgrp, tcgetpgrp};
use steprun_ledger::SweepProgress;
use steprun_sys::terminal::window_size;

use crate::render::steps::sweep_text;

const BAR_WIDTH: usize = 20;

/// Dropping it gives the row back.
pub struct Bar {
    is_wanted: bool,
    /// The terminal's height, while we have its last row.
    rows: Option<u16>,
}

impl Bar {
    pub fn new(is_quiet: bool) -> Self {
        let can_draw = std::env::var("TERM").is_ok_and(|kind| kind != "dumb");
        Self { is_wanted: !is_quiet && can_draw && io::stderr().is_terminal(), rows: None }
    }

    pub fn is_wanted(&self) -> bool {
        self.is_wanted
    }

    pub fn draw(&mut self, progress: &SweepProgress, running: usize, seconds: u64) {
        let is_ours = self.is_wanted && tcgetpgrp(io::stderr()) == Ok(getpgrp());
        let size = window_size(io::stderr()).ok().filter(|size| is_ours && size.ws_row > 2);
        let Some(libc::winsize { ws_row: rows, ws_col: columns, .. }) = size else {
            return self.clear();
        };
        if self.rows.replace(rows) != Some(rows) {
            // Makes room, and has only the rows above the last scroll.
            write(&format!("\x1bD\x1b7\x1b[1;{}r\x1b8\x1b[A", rows - 1));
        }
        let filled = BAR_WIDTH * (progress.done + progress.failed) / progress.items.max(1);
        let text = sweep_text(progress, running, seconds);
        let (line, width) =
            (format!("[{:BAR_WIDTH$}] {text}", "#".repeat(filled)), usize::from(columns));
        write(&format!("\x1b7\x1b[{rows};1H\x1b[K{line:.width$}\x1b8"));
    }

    pub fn clear(&mut self) {
        if let Some(rows) = self.rows.take() {
            write(&format!("\x1b7\x1b[r\x1b[{rows};1H\x1b[K\x1b8"));
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.clear();
    }
}

fn write(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
