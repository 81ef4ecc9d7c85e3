//! Safe wrappers for Slurm's public interface for plugins, which `spank(8)` describes.

use std::ffi::{CStr, CString, OsString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;

/// Returns the address of a function or variable of the Slurm program that has loaded the plugin.
///
/// # Safety
/// `T` must be the type of a pointer to the function or variable `name`.
pub unsafe fn symbol<T>(name: &CStr) -> Result<T, String> {
    // SAFETY: `name` is a C string that outlives the call.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    if address.is_null() {
        return Err(format!("steprun.so needs {name:?}, which this Slurm does not export"));
    }
    // SAFETY: this function's caller guarantees that `T` is the right type of pointer.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

/// The `spank_t` that Slurm passes to each hook. It is valid only until that hook returns.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(*mut c_void);

/// The function that Slurm calls with the value of a plugin's option, a `spank_opt_cb_f`.
type OptionCallback = extern "C" fn(c_int, *const c_char, c_int) -> c_int;

/// Slurm's `struct spank_option`.
#[repr(C)]
struct PluginOption {
    name: *const c_char,
    value_name: *const c_char,
    help: *const c_char,
    takes_value: c_int,
    key: c_int,
    take: OptionCallback,
}

unsafe extern "C" {
    safe fn spank_context() -> c_int;
    fn spank_option_register(handle: Handle, option: *const PluginOption) -> c_int;
    fn spank_get_item(handle: Handle, item: c_int, ...) -> c_int;
    fn spank_setenv(_: Handle, name: *const c_char, value: *const c_char, replace: c_int) -> c_int;
    fn spank_unsetenv(handle: Handle, name: *const c_char) -> c_int;
    fn slurm_spank_log(format: *const c_char, ...);
}

// The items of `spank_get_item` that the plugin uses. Slurm calls them `S_JOB_STEPID`,
// `S_JOB_LOCAL_TASK_COUNT`, `S_JOB_ENV` and `S_TASK_ID`.
const STEP_ID: c_int = 3;
const LOCAL_TASKS: c_int = 6;
const ENVIRONMENT: c_int = 10;
const LOCAL_RANK: c_int = 11;

/// Slurm gives step ids from this number up to steps that `srun` has not started, such as a batch
/// script or the interactive shell of `salloc`.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// The kind of Slurm program that has loaded the plugin.
#[derive(PartialEq)]
pub enum Context {
    Srun,
    /// The plugin is in `slurmstepd`, or in a task that `slurmstepd` has forked.
    Node,
    /// The plugin is in `sbatch` or `salloc`.
    Submitter,
    /// The plugin is in `slurmd`, or in a job's prolog or epilog, and has nothing to do.
    Other,
}

pub fn context() -> Context {
    match spank_context() {
        1 => Context::Srun,
        2 => Context::Node,
        3 => Context::Submitter,
        _ => Context::Other,
    }
}

/// Writes a line to the user's standard error, and to the node's Slurm log.
pub fn log(line: &str) {
    let line = CString::new(line).unwrap_or_default();
    // SAFETY: the format takes one string, and `line` is a C string.
    unsafe { slurm_spank_log(c"%s".as_ptr(), line.as_ptr()) };
}

/// Copies a C string. Returns `None` for a null pointer.
///
/// # Safety
/// `string` must be null or point to a C string.
pub unsafe fn text(string: *const c_char) -> Option<OsString> {
    if string.is_null() {
        return None;
    }
    // SAFETY: this function's caller guarantees that a pointer that is not null is to a C string.
    let string = unsafe { CStr::from_ptr(string) };
    Some(OsString::from_vec(string.to_bytes().into()))
}

/// Copies an array of C strings.
///
/// # Safety
/// `list` must be null, or have `count` strings, or have fewer strings and then a null pointer.
pub unsafe fn words(count: c_int, list: *const *const c_char) -> Vec<OsString> {
    let count = if list.is_null() { 0 } else { count as usize };
    // SAFETY: reading stops at `count` or at the first null, as this function's caller expects.
    (0..count).map_while(|at| unsafe { text(*list.add(at)) }).collect()
}

/// Splits `NAME=value` into two C strings. Returns `None` if the text has no `=`, or has a NUL byte.
pub fn assignment(text: &str) -> Option<(CString, CString)> {
    let (name, value) = text.split_once('=')?;
    Some((CString::new(name).ok()?, CString::new(value).ok()?))
}

// The plugin never stores a `Handle`, so each of these methods is called with a valid handle.
impl Handle {
    /// Adds an option that takes a value to the Slurm program's command line.
    pub fn add_option(
        self,
        name: &'static CStr,
        value_name: &'static CStr,
        help: &'static CStr,
        take: OptionCallback,
    ) {
        let option = PluginOption {
            name: name.as_ptr(),
            value_name: value_name.as_ptr(),
            help: help.as_ptr(),
            takes_value: 1,
            key: 0,
            take,
        };
        // SAFETY: `option` has the documented layout and static strings, and Slurm copies it.
        unsafe { spank_option_register(self, &option) };
    }

    /// Returns the environment that Slurm is preparing for the step or, in a task, for that task. That
    /// is the user's data, and is separate from this process's own environment.
    pub fn environment(self) -> impl Iterator<Item = (OsString, OsString)> {
        let mut list: *const *const c_char = std::ptr::null();
        // SAFETY: the item `S_JOB_ENV` is an array of C strings that ends with a null pointer.
        let entries = unsafe {
            spank_get_item(self, ENVIRONMENT, &raw mut list);
            words(c_int::MAX, list)
        };
        entries.into_iter().filter_map(|entry| {
            let bytes = entry.into_vec();
            let equals_at = bytes.iter().position(|&byte| byte == b'=')?;
            let name = OsString::from_vec(bytes[..equals_at].into());
            let value = OsString::from_vec(bytes[equals_at + 1..].into());
            Some((name, value))
        })
    }

    /// Returns the value of one variable of the step's or the task's environment.
    pub fn variable(self, name: &CStr) -> Option<OsString> {
        let mut variables = self.environment();
        let (_, value) =
            variables.find(|(other, _)| other.as_encoded_bytes() == name.to_bytes())?;
        Some(value)
    }

    /// Sets a variable in the step's or the task's environment. `text` is `NAME=value`.
    pub fn set(self, text: &str) -> Result<(), String> {
        if let Some((name, value)) = assignment(text) {
            // SAFETY: `name` and `value` are C strings, which Slurm copies.
            let status = unsafe { spank_setenv(self, name.as_ptr(), value.as_ptr(), 1) };
            if status == 0 {
                return Ok(());
            }
        }
        Err(format!("cannot set {text}"))
    }

    /// Removes a variable from the step's or the task's environment.
    pub fn unset(self, name: &CStr) {
        // SAFETY: `name` is a C string that outlives the call.
        unsafe { spank_unsetenv(self, name.as_ptr()) };
    }

    /// Whether `srun` has started the step. A batch script, for one, is a step that it has not.
    pub fn is_ordinary_step(self) -> bool {
        self.number(STEP_ID).is_some_and(|step| step < FIRST_SPECIAL_STEP)
    }

    /// Returns this task's rank among the step's tasks on this node, and the number of those tasks.
    /// Returns `None` unless this process is a task of a step that `srun` has started.
    pub fn local_rank_and_tasks(self) -> Option<(u32, u32)> {
        if !self.is_ordinary_step() {
            return None;
        }
        self.number(LOCAL_RANK).zip(self.number(LOCAL_TASKS))
    }

    fn number(self, item: c_int) -> Option<u32> {
        let mut number = 0u32;
        // SAFETY: the step id, the count of tasks and the task id are all 32-bit items.
        let status = unsafe { spank_get_item(self, item, &raw mut number) };
        if status == 0 { Some(number) } else { None }
    }
}
