//! Decides which user a connection to root's helper counts against. The number of connections that
//! one user may have open is limited.
//!
//! A user with subordinate uids can connect as thousands of uids from a user namespace. All such
//! connections count against the user who made the namespace.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::socket::UnixCredentials;
use nix::unistd::Pid;

use crate::caller::Caller;

/// A group of connections to the helper that count against one limit on open connections.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Account {
    /// The connections of this uid, and those from user namespaces that this uid has made.
    User(u32),
    /// The process that connected has ended or changed its uid. All such connections share one
    /// limit. Neither steprun nor its Slurm plugin connects like that, so reaching the limit takes
    /// nothing from their users.
    Unknown,
}

impl Account {
    pub fn of(peer: &UnixCredentials) -> Self {
        responsible_uid(peer).map_or(Self::Unknown, Self::User)
    }
}

/// Returns the uid on the host whose limit on connections the connecting process counts against:
/// the process's own uid, or that of the ordinary user who made its user namespace.
fn responsible_uid(peer: &UnixCredentials) -> Result<u32> {
    let caller = Caller::find(Pid::from_raw(peer.pid()), peer.uid())?;

    // A connecting process with the same `uid_map` as the helper is an ordinary process of the
    // host.
    if caller.read("uid_map")? == fs::read("/proc/self/uid_map")? {
        return Ok(peer.uid());
    }

    // A user can nest namespaces that belong to subordinate uids. So walk up from the connecting
    // process's user namespace to the outermost one, whose parent is the helper's own.
    let helpers = fs::metadata("/proc/self/ns/user")?.ino();
    let mut namespace = caller.open("ns/user")?;
    loop {
        let parent = parent_of(&namespace)?;
        if parent.metadata()?.ino() == helpers {
            break;
        }
        namespace = parent;
    }
    match owner_of(&namespace)? {
        // Root makes user namespaces for many users' containers, which must not share one limit on
        // connections.
        0 => Ok(peer.uid()),
        owner => Ok(owner),
    }
}

/// Opens the user namespace in which `namespace` was made.
#[expect(unsafe_code)]
fn parent_of(namespace: &File) -> io::Result<File> {
    // SAFETY: `NS_GET_PARENT` takes no argument, and returns a new descriptor that nothing else owns.
    unsafe {
        let parent = Errno::result(libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_PARENT))?;
        Ok(File::from_raw_fd(parent))
    }
}

/// Returns the uid that made the user namespace `namespace`.
#[expect(unsafe_code)]
fn owner_of(namespace: &File) -> io::Result<u32> {
    let mut uid: libc::uid_t = 0;
    // SAFETY: `NS_GET_OWNER_UID` writes one `uid_t` through the pointer.
    Errno::result(unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_OWNER_UID, &mut uid) })?;
    Ok(uid)
}
