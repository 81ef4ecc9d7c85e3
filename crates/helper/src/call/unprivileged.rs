//! Runs a parser in a child process that is `nobody`, so that a fault in the parser does not run as
//! root.
//!
//! The root parent still acts on the parser's answer. A parser that its input had taken over could
//! name any user but root, other limits, another `state_dir` and another `confine.cgroup_parent`. It
//! could also answer that no user is named, and steprun would then parse the same input as root.

use std::io::{self, BufReader};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, anyhow};
use nix::sys::wait::waitpid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use steprun_sys::fork;

use crate::identity::drop_privilege;

/// The uid of the user `nobody`, and the gid of that user's group.
pub const NOBODY: u32 = 65534;
pub const NO_PARSER: &str = "root cannot make the unprivileged process that reads a user's step";

/// What a parser's process sends back to its root parent, as JSON through a pipe.
#[derive(Serialize, Deserialize)]
pub enum Parsed<T> {
    Value(T),
    /// The process could not give up root, and so has not run the parser.
    CannotBecomeNobody,
}

/// Runs `parse` in a child that is `nobody`. Fails if the child cannot be made, or crashes.
#[expect(unsafe_code)]
pub fn parse_as_nobody<T: Serialize + DeserializeOwned>(
    parse: impl FnOnce() -> T,
) -> Result<Parsed<T>> {
    let (reader, writer) = io::pipe().context(NO_PARSER)?;
    let kept = vec![writer.as_raw_fd()];

    // SAFETY: steprun has one thread, and the parsers use no descriptor.
    let spawned = unsafe {
        fork::spawn(kept, || {
            let parsed = match become_nobody() {
                Ok(()) => Parsed::Value(parse()),
                Err(_) => Parsed::CannotBecomeNobody,
            };
            if serde_json::to_writer(writer, &parsed).is_ok() { 0 } else { 1 }
        })
    };
    let child = spawned.context(NO_PARSER)?;

    // Only the child that runs the parser still has the pipe's writing end, so this read ends when
    // the child does. What the child has written says all that is needed, so its exit status is
    // ignored.
    let parsed = serde_json::from_reader(BufReader::new(reader));
    let _ = waitpid(child, None);
    parsed.map_err(|_| anyhow!("{NO_PARSER}: that process ended without an answer"))
}

/// Makes this process `nobody` for good, with no supplementary groups and no capabilities.
pub fn become_nobody() -> Result<()> {
    drop_privilege(NOBODY.into(), NOBODY.into(), &[])
}
