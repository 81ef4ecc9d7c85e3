//! A `steprun-helper` of a site's own.

use std::process::Child;

use super::{Site, eventually, programs};

/// Dropping it ends the daemon, but not its sessions.
pub struct Helper(pub Child);

impl Site {
    pub fn with_helper_socket(self) -> Self {
        let socket = format!("{:?}", self.path("helper.sock"));
        self.set("confine.helper", &socket)
    }

    /// It may deny the site's device files.
    pub fn start_helper(&self) -> Helper {
        let (mut helper, socket) =
            (self.command(programs().join("steprun-helper")), self.path("helper.sock"));
        let files = (0..4).map(|index| format!("gpu{index}")).filter(|it| self.path(it).exists());
        helper.args(files.flat_map(|file| ["--device".into(), file])).arg("--listen").arg(&socket);
        let _ = std::fs::remove_file(&socket);
        let helper = Helper(helper.spawn().unwrap());
        // The flags of a socket that listens.
        let is_listening =
            |line: &str| line.contains(" 00010000 ") && line.ends_with(socket.to_str().unwrap());
        let sockets = || std::fs::read_to_string("/proc/net/unix").unwrap();
        eventually("the helper listens", || socket.exists() && sockets().lines().any(is_listening));
        helper
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}
