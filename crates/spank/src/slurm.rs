//! Slurm's public interface for plugins, as `spank(8)` describes it.

use std::ffi::{CStr, CString, OsString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;

/// # Safety
/// `T` must be the type of a pointer to what has that name.
pub unsafe fn symbol<T>(name: &CStr) -> Result<T, String> {
    // SAFETY: `name` is a string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    if address.is_null() {
        return Err(format!("steprun.so needs {name:?}, which this Slurm does not export"));
    }
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(*mut c_void);

type OptionTaker = extern "C" fn(c_int, *const c_char, c_int) -> c_int;

#[repr(C)]
struct PluginOption {
    name: *const c_char,
    value_name: *const c_char,
    help: *const c_char,
    takes_value: c_int,
    key: c_int,
    take: OptionTaker,
}

unsafe extern "C" {
    safe fn spank_context() -> c_int;
    fn spank_option_register(handle: Handle, option: *const PluginOption) -> c_int;
    fn spank_get_item(handle: Handle, item: c_int, ...) -> c_int;
    fn spank_setenv(_: Handle, name: *const c_char, value: *const c_char, replace: c_int) -> c_int;
    fn spank_unsetenv(handle: Handle, name: *const c_char) -> c_int;
    fn slurm_spank_log(format: *const c_char, ...);
}

/// What `spank_get_item` can be asked for.
const STEP_ID: c_int = 3;
const LOCAL_TASKS: c_int = 6;
const ENVIRONMENT: c_int = 10;
const LOCAL_RANK: c_int = 11;

/// The batch script, the interactive shell and their like have ids from here up.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

#[derive(PartialEq)]
pub enum Place {
    Srun,
    /// `slurmstepd`, or a task that it has forked.
    Node,
    /// `sbatch` or `salloc`.
    Submitter,
    Other,
}

pub fn place() -> Place {
    match spank_context() {
        1 => Place::Srun,
        2 => Place::Node,
        3 => Place::Submitter,
        _ => Place::Other,
    }
}

/// To the user, and to the node's log.
pub fn log(line: &str) {
    let line = CString::new(line).unwrap_or_default();
    // SAFETY: the format takes one string.
    unsafe { slurm_spank_log(c"%s".as_ptr(), line.as_ptr()) };
}

/// # Safety
/// `string` must be null or a string.
pub unsafe fn text(string: *const c_char) -> Option<OsString> {
    // SAFETY: the caller vouches for it.
    (!string.is_null())
        .then(|| OsString::from_vec(unsafe { CStr::from_ptr(string) }.to_bytes().into()))
}

/// # Safety
/// `list` must have `count` strings, or fewer and then a null.
pub unsafe fn words(count: c_int, list: *const *const c_char) -> Vec<OsString> {
    let count = if list.is_null() { 0 } else { count as usize };
    // SAFETY: the caller vouches for it.
    (0..count).map_while(|at| unsafe { text(*list.add(at)) }).collect()
}

/// `NAME=value`, for a function of C's.
pub fn assignment(text: &str) -> Option<(CString, CString)> {
    let (name, value) = text.split_once('=')?;
    Some((CString::new(name).ok()?, CString::new(value).ok()?))
}

// Each handle is one that Slurm has passed to the hook that is running.
impl Handle {
    pub fn add_option(
        self,
        name: &'static CStr,
        value_name: &'static CStr,
        help: &'static CStr,
        take: OptionTaker,
    ) {
        let [name, value_name, help] = [name, value_name, help].map(CStr::as_ptr);
        let option = PluginOption { name, value_name, help, takes_value: 1, key: 0, take };
        // SAFETY: it has the documented layout, and Slurm copies it.
        unsafe { spank_option_register(self, &option) };
    }

    /// The step's, or in a task the task's.
    pub fn environment(self) -> impl Iterator<Item = (OsString, OsString)> {
        let mut list: *const *const c_char = std::ptr::null();
        // SAFETY: this item is a list of strings that a null ends.
        let entries = unsafe {
            spank_get_item(self, ENVIRONMENT, &raw mut list);
            words(c_int::MAX, list)
        };
        entries.into_iter().filter_map(|entry| {
            let mut name = entry.into_vec();
            let value = name.split_off(name.iter().position(|&byte| byte == b'=')?).split_off(1);
            Some((OsString::from_vec(name), OsString::from_vec(value)))
        })
    }

    pub fn variable(self, name: &CStr) -> Option<OsString> {
        let is_it = |other: &OsString| other.as_encoded_bytes() == name.to_bytes();
        self.environment().find(|(other, _)| is_it(other)).map(|(_, value)| value)
    }

    pub fn set(self, text: &str) -> Result<(), String> {
        // SAFETY: both are strings, which Slurm copies.
        let set = |(name, value): (CString, CString)| unsafe {
            spank_setenv(self, name.as_ptr(), value.as_ptr(), 1)
        };
        (assignment(text).map(set) == Some(0)).then_some(()).ok_or(format!("cannot set {text}"))
    }

    pub fn unset(self, name: &CStr) {
        // SAFETY: it is a string.
        unsafe { spank_unsetenv(self, name.as_ptr()) };
    }

    /// Whether the step is one of `srun`'s, and not a batch script or its like.
    pub fn is_ordinary_step(self) -> bool {
        self.number(STEP_ID).is_some_and(|step| step < FIRST_SPECIAL_STEP)
    }

    /// `None` unless this is a task of an ordinary step.
    pub fn local_rank_and_tasks(self) -> Option<(u32, u32)> {
        if !self.is_ordinary_step() {
            return None;
        }
        self.number(LOCAL_RANK).zip(self.number(LOCAL_TASKS))
    }

    fn number(self, item: c_int) -> Option<u32> {
        let mut number = 0u32;
        // SAFETY: the items that this is called for have 32 bits.
        (unsafe { spank_get_item(self, item, &raw mut number) } == 0).then_some(number)
    }
}
