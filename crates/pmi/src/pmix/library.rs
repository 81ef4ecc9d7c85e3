//! The server's side of `libpmix`, by the types and numbers of the PMIx standard's ABI.
#![allow(unsafe_code, reason = "the library is C's")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};

const SUCCESS: c_int = 0;
const NOT_SUPPORTED: c_int = -47;
/// It is done already, so no callback follows.
const DONE: c_int = -157;
const EVERY_RANK: u32 = u32::MAX - 1;

/// What the library asks of the launcher. It calls from threads of its own.
pub trait Host: Sync {
    fn connected(&self, rank: usize);
    fn finalized(&self, rank: usize);
    fn aborted(&self, rank: usize, code: i32);
    /// Every node's `data`, joined. `members` counts the ranks that take part, unless that is all.
    fn fence(&self, members: Option<usize>, data: &[u8]) -> Option<Vec<u8>>;
}

static HOST: OnceLock<&'static dyn Host> = OnceLock::new();

pub enum Value {
    True,
    Text(String),
    Short(usize),
    Number(usize),
    Rank(usize),
    List(Vec<(&'static str, Value)>),
}

#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Typed,
}

#[repr(C)]
struct Typed {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    short: u16,
    number: u32,
    pointer: *const c_void,
    largest: [usize; 3],
}

#[repr(C)]
struct Array {
    kind: u16,
    length: usize,
    entries: *const Info,
}

/// What they point to is never freed: the process serves one step.
fn infos(facts: &[(&str, Value)]) -> &'static [Info] {
    let info = |(key, value): &(&str, Value)| {
        let (kind, data) = match value {
            Value::True => (1, Data { flag: true }),
            Value::Text(text) => {
                let text = CString::new(&**text).unwrap_or_default();
                (3, Data { pointer: text.into_raw().cast() })
            }
            Value::Short(number) => (13, Data { short: *number as u16 }),
            Value::Number(number) => (14, Data { number: *number as u32 }),
            Value::Rank(rank) => (40, Data { number: *rank as u32 }),
            Value::List(facts) => {
                let array = Array { kind: 24, length: facts.len(), entries: infos(facts).as_ptr() };
                (39, Data { pointer: Box::into_raw(Box::new(array)).cast() })
            }
        };
        Info { key: padded(key), flags: 0, value: Typed { kind, data } }
    };
    Vec::from_iter(facts.iter().map(info)).leak()
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = text.bytes().take(N - 1);
    std::array::from_fn(|_| bytes.next().unwrap_or(0))
}

type Unused = *const c_void;

pub struct Library {
    init: unsafe extern "C" fn(*const Unused, *const Info, usize) -> c_int,
    add_namespace:
        unsafe extern "C" fn(*const u8, c_int, *const Info, usize, Unused, Unused) -> c_int,
    add_client: unsafe extern "C" fn(*const Process, u32, u32, Unused, Unused, Unused) -> c_int,
    environment: unsafe extern "C" fn(*const Process, *mut *mut *const c_char) -> c_int,
}

impl Library {
    pub fn load(name: &str) -> Result<Self> {
        // SAFETY: this process has one thread yet. The tasks' variables say the same.
        unsafe { std::env::set_var("PMIX_MCA_gds", "hash") };
        // Its own plugins need its symbols.
        let (path, flags) = (CString::new(name)?, libc::RTLD_NOW | libc::RTLD_GLOBAL);
        // SAFETY: it is a string, and the library is the user's or the system's.
        let handle = unsafe { libc::dlopen(path.as_ptr(), flags) };
        ensure!(!handle.is_null(), "{name} cannot be loaded");
        /// `T` must be the function's type.
        unsafe fn function<T>(handle: *mut c_void, name: &CStr) -> Result<T> {
            // SAFETY: the handle is open, and the caller vouches for the type.
            unsafe {
                let address = libc::dlsym(handle, name.as_ptr());
                ensure!(!address.is_null(), "libpmix has no {name:?}");
                Ok(std::mem::transmute_copy(&address))
            }
        }
        // SAFETY: each field has the type that the standard gives its function.
        unsafe {
            Ok(Self {
                init: function(handle, c"PMIx_server_init")?,
                add_namespace: function(handle, c"PMIx_server_register_nspace")?,
                add_client: function(handle, c"PMIx_server_register_client")?,
                environment: function(handle, c"PMIx_server_setup_fork")?,
            })
        }
    }

    pub fn start(&self, host: &'static dyn Host, settings: &[(&str, Value)]) -> Result<()> {
        HOST.get_or_init(|| host);
        // Each version has added callbacks, and none has this many.
        let mut callbacks = vec![null(); 64];
        let ours = [connected as Unused, finalized as Unused, aborted as Unused, fence as Unused];
        callbacks[..ours.len()].copy_from_slice(&ours);
        let settings = infos(settings);
        // SAFETY: both lists last for ever.
        check("start", unsafe {
            (self.init)(callbacks.leak().as_ptr(), settings.as_ptr(), settings.len())
        })
    }

    /// Returns the address at which `ranks` can then call the library.
    pub fn register(
        &self,
        name: &str,
        ranks: Range<usize>,
        facts: &[(&str, Value)],
    ) -> Result<String> {
        let process = |rank| Process { namespace: padded(name), rank: rank as u32 };
        let (first, facts) = (process(ranks.start), infos(facts));
        let (uid, gid) = (nix::unistd::geteuid().as_raw(), nix::unistd::getegid().as_raw());
        let (name, count) = (first.namespace.as_ptr(), ranks.len() as c_int);
        let mut variables: *mut *const c_char = null_mut();
        // SAFETY: with no callback each call is over when it returns. The last gives a list of
        // strings that a null ends.
        unsafe {
            let status =
                (self.add_namespace)(name, count, facts.as_ptr(), facts.len(), null(), null());
            check("take the step", status)?;
            for rank in ranks {
                check(
                    "take a task",
                    (self.add_client)(&process(rank), uid, gid, null(), null(), null()),
                )?;
            }
            check("give its address", (self.environment)(&first, &raw mut variables))?;
            let all = (0..).map(|at| *variables.add(at)).take_while(|entry| !entry.is_null());
            let mut all = all.filter_map(|entry| CStr::from_ptr(entry).to_str().ok());
            let address = all.find_map(|entry| entry.split_once(";tcp4://"));
            Ok(address.context("libpmix does not listen on IPv4")?.1.into())
        }
    }
}

fn check(action: &str, status: c_int) -> Result<()> {
    if ![SUCCESS, DONE].contains(&status) {
        bail!("libpmix cannot {action}: error {status}");
    }
    Ok(())
}

// These leave out the last arguments, which C's calling conventions allow.

extern "C" fn connected(process: &Process) -> c_int {
    HOST.wait().connected(process.rank as usize);
    DONE
}

extern "C" fn finalized(process: &Process) -> c_int {
    HOST.wait().finalized(process.rank as usize);
    DONE
}

/// The task gets no answer, and waits to be ended with the others.
extern "C" fn aborted(process: &Process, _: Unused, code: c_int) -> c_int {
    HOST.wait().aborted(process.rank as usize, code);
    SUCCESS
}

type Release = extern "C" fn(Box<Vec<u8>>);
type FenceOver = extern "C" fn(c_int, *const u8, usize, usize, Release, Box<Vec<u8>>);

#[expect(clippy::box_collection, reason = "C carries it as one pointer")]
extern "C" fn release(_: Box<Vec<u8>>) {}

unsafe extern "C" fn fence(
    first: &Process,
    members: usize,
    _: *const Info,
    _: usize,
    data: *const u8,
    length: usize,
    over: FenceOver,
    context: usize,
) -> c_int {
    let members = (first.rank != EVERY_RANK).then_some(members);
    // SAFETY: the library passes that many bytes.
    let data = (length > 0).then(|| unsafe { std::slice::from_raw_parts(data, length) }.to_vec());
    // Other nodes may keep it waiting, and the library's thread must go on serving.
    let waiter = std::thread::Builder::new().spawn(move || {
        let all = HOST.wait().fence(members, &data.unwrap_or_default());
        let status = if all.is_some() { SUCCESS } else { NOT_SUPPORTED };
        let all = Box::new(all.unwrap_or_default());
        let start = if all.is_empty() { null() } else { all.as_ptr() };
        over(status, start, all.len(), context, release, all);
    });
    if waiter.is_ok() { SUCCESS } else { NOT_SUPPORTED }
}
