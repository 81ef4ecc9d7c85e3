//! Bindings for the server functions of `libpmix`, which is loaded at run time. The types and the
//! numbers are those of the PMIx standard's ABI.
#![allow(unsafe_code, reason = "libpmix is a C library")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};

const SUCCESS: c_int = 0;
const NOT_SUPPORTED: c_int = -47;
/// `PMIX_OPERATION_SUCCEEDED`: the operation is already complete, so no callback will follow.
const DONE: c_int = -157;
/// `PMIX_RANK_WILDCARD`, which stands for all the ranks of a step.
const EVERY_RANK: u32 = u32::MAX - 1;

// The `pmix_data_type_t` numbers of the types that steprun passes to `libpmix`.
const PMIX_BOOL: u16 = 1;
const PMIX_STRING: u16 = 3;
const PMIX_UINT16: u16 = 13;
const PMIX_UINT32: u16 = 14;
const PMIX_INFO: u16 = 24;
const PMIX_DATA_ARRAY: u16 = 39;
const PMIX_PROC_RANK: u16 = 40;

/// The callbacks that `libpmix` makes to the program that hosts it. The library makes them from
/// threads of its own. Ranks count over the whole step.
pub trait Host: Sync {
    /// Reports that a task has called `MPI_Init`.
    fn connected(&self, rank: usize);
    /// Reports that a task has called `MPI_Finalize`.
    fn finalized(&self, rank: usize);
    /// Reports that a task has called `MPI_Abort`.
    fn aborted(&self, rank: usize, code: i32);
    /// Carries out a barrier across the nodes. Returns the `data` of every node joined together, or
    /// `None` on failure. `members` is the number of ranks that take part, or `None` for all ranks.
    fn fence(&self, members: Option<usize>, data: &[u8]) -> Option<Vec<u8>>;
}

/// The object that handles `libpmix`'s callbacks. It is a global because the callbacks have no
/// argument to carry it in.
static HOST: OnceLock<&'static dyn Host> = OnceLock::new();

/// The value of one setting or fact that is passed to `libpmix`.
pub enum Value {
    True,
    Text(String),
    Short(usize),
    Number(usize),
    Rank(usize),
    List(Vec<(&'static str, Value)>),
}

/// The PMIx standard's `pmix_proc_t`, which names one task.
#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

impl Process {
    fn new(namespace: &str, rank: usize) -> Self {
        Self { namespace: padded(namespace), rank: rank as u32 }
    }
}

/// The PMIx standard's `pmix_info_t`, a key with its value.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Typed,
}

/// The PMIx standard's `pmix_value_t`. `kind` says which field of `data` is set.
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
    /// A field that is never used, and gives the union the size that it has in C.
    largest: [usize; 3],
}

/// The PMIx standard's `pmix_data_array_t`.
#[repr(C)]
struct Array {
    kind: u16,
    length: usize,
    entries: *const Info,
}

/// Converts keys and values to `libpmix`'s `pmix_info_t`. The memory is never freed, which is
/// harmless in a process that serves only one step.
fn infos(facts: &[(&str, Value)]) -> &'static [Info] {
    let mut infos = Vec::new();
    for (key, value) in facts {
        infos.push(Info { key: padded(key), flags: 0, value: typed(value) });
    }
    infos.leak()
}

fn typed(value: &Value) -> Typed {
    let (kind, data) = match value {
        Value::True => (PMIX_BOOL, Data { flag: true }),
        Value::Text(text) => {
            let text = CString::new(text.as_str()).unwrap_or_default();
            (PMIX_STRING, Data { pointer: text.into_raw().cast() })
        }
        Value::Short(number) => (PMIX_UINT16, Data { short: *number as u16 }),
        Value::Number(number) => (PMIX_UINT32, Data { number: *number as u32 }),
        Value::Rank(rank) => (PMIX_PROC_RANK, Data { number: *rank as u32 }),
        Value::List(facts) => {
            let array =
                Array { kind: PMIX_INFO, length: facts.len(), entries: infos(facts).as_ptr() };
            (PMIX_DATA_ARRAY, Data { pointer: Box::into_raw(Box::new(array)).cast() })
        }
    };
    Typed { kind, data }
}

/// Returns `text` as a C string in an array of fixed size, cut short if it does not fit.
fn padded<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = text.bytes().take(N - 1);
    std::array::from_fn(|_| bytes.next().unwrap_or(0))
}

/// A pointer argument that steprun neither sets nor reads.
type Unused = *const c_void;

/// The functions that steprun calls in a `libpmix` that it has loaded.
pub struct Library {
    init: unsafe extern "C" fn(*const Unused, *const Info, usize) -> c_int,
    add_namespace:
        unsafe extern "C" fn(*const u8, c_int, *const Info, usize, Unused, Unused) -> c_int,
    add_client: unsafe extern "C" fn(*const Process, u32, u32, Unused, Unused, Unused) -> c_int,
    environment: unsafe extern "C" fn(*const Process, *mut *mut *const c_char) -> c_int,
}

impl Library {
    /// Loads the library from `name`, which is a path or a name for `dlopen` to search for.
    pub fn load(name: &str) -> Result<Self> {
        // `libpmix`'s server must use the same data store (`gds`) that the tasks' environment tells
        // the tasks to use.
        // SAFETY: this process still has only one thread.
        unsafe { std::env::set_var("PMIX_MCA_gds", "hash") };

        // `libpmix` loads plugins of its own, which need its symbols to be global.
        let path = CString::new(name)?;
        let flags = libc::RTLD_NOW | libc::RTLD_GLOBAL;
        // SAFETY: `path` is a C string. The library's code runs as the user whose tasks use it.
        let handle = unsafe { libc::dlopen(path.as_ptr(), flags) };
        ensure!(!handle.is_null(), "{name} cannot be loaded");

        // SAFETY: each field has the type that the PMIx standard gives to its function.
        unsafe {
            Ok(Self {
                init: function(handle, c"PMIx_server_init")?,
                add_namespace: function(handle, c"PMIx_server_register_nspace")?,
                add_client: function(handle, c"PMIx_server_register_client")?,
                environment: function(handle, c"PMIx_server_setup_fork")?,
            })
        }
    }

    /// Starts `libpmix`'s server, with threads of its own. The server's callbacks go to `host`.
    pub fn start(&self, host: &'static dyn Host, settings: &[(&str, Value)]) -> Result<()> {
        HOST.get_or_init(|| host);
        // `libpmix` takes a structure of function pointers, in which null means "not supported".
        // Each version has added to the structure, and none has as many as 64 entries.
        let mut callbacks = vec![null(); 64];
        let ours = [connected as Unused, finalized as Unused, aborted as Unused, fence as Unused];
        callbacks[..ours.len()].copy_from_slice(&ours);
        let settings = infos(settings);
        // SAFETY: the callbacks and the settings are leaked, and so outlive `libpmix`.
        check("start", unsafe {
            (self.init)(callbacks.leak().as_ptr(), settings.as_ptr(), settings.len())
        })
    }

    /// Tells `libpmix` about the step `name`, whose tasks on this node are `ranks`. Returns the TCP
    /// address at which the library then accepts those tasks.
    pub fn register(
        &self,
        name: &str,
        ranks: Range<usize>,
        facts: &[(&str, Value)],
    ) -> Result<String> {
        let first = Process::new(name, ranks.start);
        let namespace = first.namespace.as_ptr();
        let count = ranks.len() as c_int;
        let facts = infos(facts);
        let uid = nix::unistd::geteuid().as_raw();
        let gid = nix::unistd::getegid().as_raw();
        let mut variables: *mut *const c_char = null_mut();
        // SAFETY: no callback is passed, so the library is done with each call's arguments when the
        // call returns. `PMIx_server_setup_fork` gives an array of C strings that ends with a null.
        unsafe {
            let status =
                (self.add_namespace)(namespace, count, facts.as_ptr(), facts.len(), null(), null());
            check("take the step", status)?;
            for rank in ranks {
                let task = Process::new(name, rank);
                check("take a task", (self.add_client)(&task, uid, gid, null(), null(), null()))?;
            }

            // `libpmix` reveals its server's address only in the environment variables that it
            // makes for a task.
            check("give its address", (self.environment)(&first, &raw mut variables))?;
            let all = (0..).map(|at| *variables.add(at)).take_while(|entry| !entry.is_null());
            let mut all = all.filter_map(|entry| CStr::from_ptr(entry).to_str().ok());
            let address = all.find_map(|entry| entry.split_once(";tcp4://"));
            Ok(address.context("libpmix does not listen on IPv4")?.1.into())
        }
    }
}

/// Returns the function `name` of the library that `handle` refers to.
///
/// # Safety
/// `handle` must come from `dlopen`, and `T` must be the type of a pointer to that function.
unsafe fn function<T>(handle: *mut c_void, name: &CStr) -> Result<T> {
    // SAFETY: this function's caller guarantees that `handle` comes from `dlopen`, and that `T` is
    // the type of a pointer to the function `name`.
    unsafe {
        let address = libc::dlsym(handle, name.as_ptr());
        ensure!(!address.is_null(), "libpmix has no {name:?}");
        Ok(std::mem::transmute_copy(&address))
    }
}

/// Turns the status of a call to `libpmix` into a result. `action` says what the call was for.
fn check(action: &str, status: c_int) -> Result<()> {
    if ![SUCCESS, DONE].contains(&status) {
        bail!("libpmix cannot {action}: error {status}");
    }
    Ok(())
}

// The callbacks that steprun gives to `libpmix` declare only the leading arguments that they use.
// C's calling conventions allow the library to pass more.

extern "C" fn connected(process: &Process) -> c_int {
    HOST.wait().connected(process.rank as usize);
    DONE
}

extern "C" fn finalized(process: &Process) -> c_int {
    HOST.wait().finalized(process.rank as usize);
    DONE
}

/// The callback for `MPI_Abort`. It never completes the request, so the task that has aborted waits
/// until steprun ends it together with the other tasks.
extern "C" fn aborted(process: &Process, _: Unused, code: c_int) -> c_int {
    HOST.wait().aborted(process.rank as usize, code);
    SUCCESS
}

/// The function that `libpmix` calls when it has finished with the result of a fence.
type Release = extern "C" fn(Box<Vec<u8>>);
/// `libpmix`'s `pmix_modex_cbfunc_t`, which steprun calls with the result of a fence.
type FenceOver = extern "C" fn(c_int, *const u8, usize, usize, Release, Box<Vec<u8>>);

#[expect(clippy::box_collection, reason = "the library carries the value as one pointer")]
extern "C" fn release(_: Box<Vec<u8>>) {}

/// The callback for a fence, which is a barrier that also swaps data. The library calls it when all
/// of this node's tasks have arrived.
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
    let members = if first.rank == EVERY_RANK { None } else { Some(members) };
    let data = match length {
        0 => Vec::new(),
        // SAFETY: `libpmix` passes `length` bytes at `data`.
        _ => unsafe { std::slice::from_raw_parts(data, length) }.to_vec(),
    };

    // The fence waits for other nodes in a new thread, since `libpmix`'s own thread must go on
    // serving the tasks.
    let waiter = std::thread::Builder::new().spawn(move || {
        let all = HOST.wait().fence(members, &data);
        let status = if all.is_some() { SUCCESS } else { NOT_SUPPORTED };
        let all = Box::new(all.unwrap_or_default());
        let start = if all.is_empty() { null() } else { all.as_ptr() };
        over(status, start, all.len(), context, release, all);
    });
    if waiter.is_ok() { SUCCESS } else { NOT_SUPPORTED }
}
