//! `srun`'s parsed options. No public call gives them, so these are looked up by name, and nothing
//! is assumed of how they are stored.

use std::ffi::{CStr, CString, OsString, c_char, c_int, c_void};

use crate::slurm::{self, symbol};

/// All that bear on a step's GPUs and CPUs.
const NAMES: &str = "cpu-bind cpus-per-task distribution exact exclusive external-launcher \
    gpu-bind gpus gpus-per-node gpus-per-socket gpus-per-task gres hint interactive \
    jobid mem-bind nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket \
    ntasks-per-tres overcommit quiet threads-per-core tres-bind tres-per-task";

type Options = *mut c_void;

pub struct SrunOptions {
    parsed: Options,
    table: unsafe extern "C" fn(Options, *mut *mut c_char) -> *const libc::option,
    is_set: unsafe extern "C" fn(Options, *const c_char) -> bool,
    is_by_flag: unsafe extern "C" fn(Options, c_int) -> bool,
    get: unsafe extern "C" fn(Options, *const c_char) -> *const c_char,
    set: unsafe extern "C" fn(Options, *const c_char, *const c_char, bool) -> c_int,
    reset: unsafe extern "C" fn(Options, *const c_char) -> bool,
}

impl SrunOptions {
    /// Call this only under a release that the plugin knows.
    pub fn find() -> Result<Self, String> {
        // SAFETY: each has its field's type in the releases that the plugin knows.
        unsafe {
            Ok(Self {
                parsed: symbol(c"opt")?,
                table: symbol(c"slurm_option_table_create")?,
                is_set: symbol(c"slurm_option_isset")?,
                is_by_flag: symbol(c"slurm_option_set_by_cli")?,
                get: symbol(c"slurm_option_get")?,
                set: symbol(c"slurm_option_set")?,
                reset: symbol(c"slurm_option_reset")?,
            })
        }
    }

    /// `--NAME=value` for each that a flag has set, and `NAME=value` for the others that are set.
    /// The few kilobytes that Slurm allocates for this last until `srun` ends.
    pub fn words(&self) -> Vec<OsString> {
        let (mut words, mut letters) = (Vec::new(), std::ptr::null_mut());
        // SAFETY: the table is `getopt_long`'s, which an entry with no name ends.
        unsafe {
            let mut next = (self.table)(self.parsed, &mut letters);
            while let Some(option) = next.as_ref().filter(|option| !option.name.is_null()) {
                let name = CStr::from_ptr(option.name).to_string_lossy();
                // Other options fill `tres-bind` in, and it is what the nodes go by.
                if NAMES.split(' ').any(|known| known == name)
                    && ((self.is_set)(self.parsed, option.name) || name == "tres-bind")
                {
                    let dashes = if (self.is_by_flag)(self.parsed, option.val) { "--" } else { "" };
                    let mut value = slurm::text((self.get)(self.parsed, option.name));
                    if name == "cpu-bind" {
                        // Slurm keeps no text of `none` or `rank_ldom`.
                        value.get_or_insert_default();
                    }
                    if let Some(value) = value {
                        words.push(OsString::from_iter([format!("{dashes}{name}=").into(), value]));
                    }
                }
                next = next.add(1);
            }
        }
        words
    }

    /// The id of the job that the step is for. `None` if `srun` is to make a job.
    pub fn job(&self) -> Option<OsString> {
        let name = c"jobid".as_ptr();
        // SAFETY: the name is a string, and so is the result.
        unsafe {
            if !(self.is_set)(self.parsed, name) {
                return None;
            }
            slurm::text((self.get)(self.parsed, name))
        }
    }

    /// Makes `srun` go on as if the option had not been given.
    pub fn reset(&self, name: &str) -> Result<(), String> {
        let c_name = CString::new(name).unwrap_or_default();
        // SAFETY: the name is a string.
        if unsafe { (self.reset)(self.parsed, c_name.as_ptr()) } {
            return Ok(());
        }
        Err(format!("srun has no option --{name}"))
    }

    /// `text` is `NAME=value`.
    pub fn set(&self, text: &str) -> Result<(), String> {
        let status = slurm::assignment(text).map(|(name, value)| {
            // SAFETY: both are strings, which Slurm copies.
            unsafe { (self.set)(self.parsed, name.as_ptr(), value.as_ptr(), false) }
        });
        (status == Some(0)).then_some(()).ok_or(format!("srun does not take --{text}"))
    }
}
