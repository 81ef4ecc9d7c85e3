//! Starts a child that runs in its parent's memory until it calls `exec`, as `posix_spawn` does. That
//! spares the kernel the work of copying an address space which `exec` would throw away at once.

use std::ffi::{c_int, c_void};
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::Pid;

/// The child's stack: 1 MiB, in 16-byte words for their alignment. Only the pages that the child
/// touches cost anything.
static mut STACK: [u128; 1 << 16] = [0; _];

/// Whether a library may have been preloaded into this process, as profilers and tracers are. Such a
/// library can wrap `execve` with code that takes a lock or changes the library's state, and so must
/// not run in memory that another process goes on using.
pub fn may_have_preloaded_library() -> bool {
    ["LD_PRELOAD", "LD_AUDIT"].iter().any(|name| std::env::var_os(name).is_some())
        || Path::new("/etc/ld.so.preload").exists()
}

/// Starts a child with `CLONE_VM`, and returns its id. The child runs `body`, and exits with the
/// status that `body` returns. `body` is never freed.
///
/// As after a fork, the child has its own descriptors, limits and signal state. Unlike `vfork`, this
/// returns at once. Before Linux 5.16, a signal that makes the child dump core before its `exec` also
/// kills this process.
///
/// # Safety
/// Until the child has called `exec` successfully or has ended:
/// - this function must not be called again;
/// - this process must not change or free any memory that the child reads;
/// - the two processes must take turns in the C library, since they have one `errno` and one allocator.
pub unsafe fn spawn<Body: Fn() -> u8>(body: Body) -> nix::Result<Pid> {
    extern "C" fn run<Body: Fn() -> u8>(body: *mut c_void) -> c_int {
        // SAFETY: `spawn` passes a pointer to a `Body` that it never frees.
        let body = unsafe { &*body.cast::<Body>() };
        body().into()
    }
    let body = Box::into_raw(Box::new(body));
    let top_of_stack = (&raw mut STACK).wrapping_add(1);
    let flags = libc::CLONE_VM | libc::SIGCHLD;
    // SAFETY: this function's caller guarantees that no other child uses the stack, and that the two
    // processes do not disturb each other.
    let child = unsafe { libc::clone(run::<Body>, top_of_stack.cast(), flags, body.cast()) };
    Errno::result(child).map(Pid::from_raw)
}
