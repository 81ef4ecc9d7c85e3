//! Starts a `steprun-helper` that serves only one test.

use std::path::Path;
use std::process::Child;

use super::{Site, eventually, programs};

/// A running `steprun-helper`. Dropping this value kills it, but not the processes that it forked
/// for its clients.
pub struct Helper(pub Child);

impl Site {
    /// Configures steprun to use the `steprun-helper` that [`Site::start_helper`] starts.
    pub fn with_helper_socket(self) -> Self {
        let socket = format!("{:?}", self.path("helper.sock"));
        self.set("confine.helper", &socket)
    }

    /// Starts a `steprun-helper` that is allowed to deny the test's stand-in GPUs, and waits until
    /// it listens.
    pub fn start_helper(&self) -> Helper {
        let socket = self.path("helper.sock");
        let mut command = self.command(programs().join("steprun-helper"));
        for file in ["gpu0", "gpu1", "gpu2", "gpu3"] {
            if self.path(file).exists() {
                command.args(["--device", file]);
            }
        }
        let _ = std::fs::remove_file(&socket);
        let helper = Helper(command.arg("--listen").arg(&socket).spawn().unwrap());
        eventually("the helper listens", || socket.exists() && is_listening(&socket));
        helper
    }
}

fn is_listening(socket: &Path) -> bool {
    // In `/proc/net/unix`, a listening socket has the flag `__SO_ACCEPTCON`, which is 0x10000.
    let sockets = std::fs::read_to_string("/proc/net/unix").unwrap();
    let path = socket.to_str().unwrap();
    sockets.lines().any(|line| line.contains(" 00010000 ") && line.ends_with(path))
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
