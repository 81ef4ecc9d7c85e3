//! Starts a child that runs in its parent's memory until it calls `exec`, as `posix_spawn` does. That
//! spares the kernel the work of copying an address space which `exec` would throw away at once.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use nix::errno::Errno;
use nix::unistd::Pid;

/// The size of the child's stack, in 16-byte words, which gives the stack the alignment that it needs.
const STACK_WORDS: usize = 32 * 1024 / size_of::<u128>();

/// What a child that shares its parent's memory needs in that memory: a stack, and a function to run.
pub struct ChildMemory<'a> {
    stack: Box<[MaybeUninit<u128>]>,
    body: Body<'a>,
}

/// The function that the child runs. If it returns, the child exits with the returned status.
type Body<'a> = Box<dyn Fn() -> u8 + 'a>;

impl<'a> ChildMemory<'a> {
    pub fn new(body: impl Fn() -> u8 + 'a) -> Box<Self> {
        Box::new(Self { stack: Box::new_uninit_slice(STACK_WORDS), body: Box::new(body) })
    }

    /// Starts the child with `CLONE_VM`, and returns its id. As after a fork, the child has its own
    /// descriptors, limits and signal state. Unlike `vfork`, this returns at once.
    ///
    /// # Safety
    /// Until the child has called `exec` successfully or has ended:
    /// - this value must not be moved or dropped;
    /// - the child may only make system calls, and read memory that this process does not change;
    /// - the two processes have the same `errno`, so while one of them makes a call that can fail,
    ///   the other must not.
    pub unsafe fn start(&mut self) -> nix::Result<Pid> {
        extern "C" fn run(body: *mut c_void) -> c_int {
            // SAFETY: `start` passes a pointer to `self.body`, which its caller keeps alive.
            let body = unsafe { &*body.cast::<Body<'_>>() };
            body().into()
        }
        let top_of_stack = self.stack.as_mut_ptr_range().end;
        let flags = libc::CLONE_VM | libc::SIGCHLD;
        // SAFETY: nothing else uses the stack, and this function's caller guarantees the rest.
        let child =
            unsafe { libc::clone(run, top_of_stack.cast(), flags, (&raw mut self.body).cast()) };
        Errno::result(child).map(Pid::from_raw)
    }
}
