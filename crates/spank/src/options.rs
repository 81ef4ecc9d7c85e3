//! Reads and changes the options that `srun` has parsed.
//!
//! SPANK has no call for that, so the plugin finds `srun`'s own accessor functions with `dlsym`. The
//! plugin assumes nothing about the layout of the structure that holds the options.

use std::ffi::{CStr, CString, OsString, c_char, c_int, c_void};

use crate::slurm::{self, symbol};

/// The names of the `srun` options that affect which GPUs and CPUs a step's tasks get.
const NAMES: &str = "cpu-bind cpus-per-task distribution exact exclusive external-launcher \
    gpu-bind gpus gpus-per-node gpus-per-socket gpus-per-task gres hint interactive \
    jobid mem-bind nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket \
    ntasks-per-tres overcommit quiet threads-per-core tres-bind tres-per-task";

/// A pointer to Slurm's `slurm_opt_t`, which the plugin only passes back to Slurm.
type Options = *mut c_void;

/// The parsed options of the `srun` that has loaded the plugin, and Slurm's functions to access them.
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
    /// Looks up `srun`'s parsed options, and the functions that access them. They are private to
    /// Slurm, so call this only after `release::ensure_known` has succeeded.
    pub fn find() -> Result<Self, String> {
        // SAFETY: each symbol has its field's type in all the Slurm releases that the plugin knows.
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

    /// Returns a word for each option in [`NAMES`] that is set: `--NAME=value` if a flag has set the
    /// option, and `NAME=value` if a variable or another option has.
    ///
    /// The few kilobytes that Slurm allocates for this are not freed until `srun` ends.
    pub fn words(&self) -> Vec<OsString> {
        let mut words = Vec::new();
        let mut short_options = std::ptr::null_mut();
        // SAFETY: Slurm returns a table for `getopt_long`, which ends with an entry that has no name.
        unsafe {
            let mut next = (self.table)(self.parsed, &mut short_options);
            while let Some(option) = next.as_ref()
                && !option.name.is_null()
            {
                words.extend(self.word_for(option));
                next = next.add(1);
            }
        }
        words
    }

    /// Returns one of `srun`'s options as `--NAME=value` or `NAME=value`, or `None` if the option
    /// is not set or is not in [`NAMES`].
    ///
    /// # Safety
    /// `option` must be an entry of Slurm's table of options, other than the last.
    unsafe fn word_for(&self, option: &libc::option) -> Option<OsString> {
        // SAFETY: an entry's name is a C string, and `slurm_option_get` returns a C string or null.
        unsafe {
            let name = CStr::from_ptr(option.name).to_string_lossy();
            if !NAMES.split(' ').any(|known| known == name) {
                return None;
            }
            // `tres-bind` is read even if Slurm does not mark it as set. Slurm's nodes bind GPUs by
            // that option, and `--gpu-bind` and other options fill it in without marking it.
            if !(self.is_set)(self.parsed, option.name) && name != "tres-bind" {
                return None;
            }
            let dashes = if (self.is_by_flag)(self.parsed, option.val) { "--" } else { "" };
            let value = match slurm::text((self.get)(self.parsed, option.name)) {
                Some(value) => value,
                // Slurm keeps no text for `--cpu-bind=none` or `--cpu-bind=rank_ldom`.
                None if name == "cpu-bind" => OsString::new(),
                None => return None,
            };
            let mut word = OsString::from(format!("{dashes}{name}="));
            word.push(value);
            Some(word)
        }
    }

    /// Returns the id of the job that the step is for, or `None` if `srun` is to make a new job.
    pub fn job(&self) -> Option<OsString> {
        let name = c"jobid".as_ptr();
        // SAFETY: `name` is a C string, and `slurm_option_get` returns a C string or null.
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
        // SAFETY: `c_name` is a C string that outlives the call.
        if unsafe { (self.reset)(self.parsed, c_name.as_ptr()) } {
            return Ok(());
        }
        Err(format!("srun has no option --{name}"))
    }

    /// Sets an option as if it had been given to `srun`. `text` is `NAME=value`.
    pub fn set(&self, text: &str) -> Result<(), String> {
        if let Some((name, value)) = slurm::assignment(text) {
            // SAFETY: `name` and `value` are C strings, which Slurm copies.
            let status = unsafe { (self.set)(self.parsed, name.as_ptr(), value.as_ptr(), false) };
            if status == 0 {
                return Ok(());
            }
        }
        Err(format!("srun does not take --{text}"))
    }
}
