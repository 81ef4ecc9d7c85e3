//! `srun`'s parsed options. No public call gives them, so these are looked up by name, and nothing
//! is assumed of how they are stored.

use std::ffi::{CStr, OsString, c_char, c_int, c_void};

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
}

impl SrunOptions {
    pub fn find() -> Result<Self, String> {
        // SAFETY: each has its field's type in the releases that the plugin is loaded by.
        unsafe {
            Ok(Self {
                parsed: symbol(c"opt")?,
                table: symbol(c"slurm_option_table_create")?,
                is_set: symbol(c"slurm_option_isset")?,
                is_by_flag: symbol(c"slurm_option_set_by_cli")?,
                get: symbol(c"slurm_option_get")?,
                set: symbol(c"slurm_option_set")?,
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
                    let value = slurm::text((self.get)(self.parsed, option.name));
                    words.extend(value.map(|it| crate::joined(&format!("{dashes}{name}="), &it)));
                }
                next = next.add(1);
            }
        }
        words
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
