//! Which release of Slurm has loaded the plugin.
//!
//! Slurm loads a plugin only if the plugin's `plugin_version` is Slurm's own release, and a
//! `required` plugin that does not load stops `slurmd`. So the plugin sets that symbol while it is
//! being loaded, to whatever release it finds itself in.

use std::ffi::{CString, c_long};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::slurm::{self, symbol};

/// The library interfaces of the releases whose source the plugin has been checked against.
/// Each release has the next number.
const KNOWN_INTERFACES: RangeInclusive<c_long> = 40..=46;
const KNOWN_RELEASES: &str = "23.11 to 26.11";

#[unsafe(export_name = "plugin_name")]
static NAME: [u8; 8] = *b"steprun\0";
#[unsafe(export_name = "plugin_type")]
static KIND: [u8; 6] = *b"spank\0";
#[unsafe(export_name = "spank_plugin_version")]
static OWN_VERSION: u32 = 1;
/// The year, the month and the patch level, in a byte each. Slurm ignores the patch level.
#[unsafe(export_name = "plugin_version")]
static RELEASE: AtomicU32 = AtomicU32::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = set_release;

type InterfaceFunction = extern "C" fn() -> c_long;

extern "C" fn set_release() {
    let Some(function) = interface_function() else { return };
    let interface = function() >> 16;
    let mut release = release_by_calendar(interface);
    if !KNOWN_INTERFACES.contains(&interface) {
        // A later Slurm may have left its calendar, but its own plugins state its release.
        release = release_of_slurms_plugins(function).unwrap_or(release);
    }
    RELEASE.store(release, Ordering::Relaxed);
}

/// Fails under a release whose private functions may differ from those that the plugin calls.
pub fn ensure_known() -> Result<(), String> {
    let interface = interface_function().map(|function| function() >> 16);
    if interface.is_some_and(|interface| KNOWN_INTERFACES.contains(&interface)) {
        return Ok(());
    }
    Err(format!("steprun.so knows Slurm {KNOWN_RELEASES}, and this is another release"))
}

fn interface_function() -> Option<InterfaceFunction> {
    // SAFETY: the function is public, and has this signature in every release.
    unsafe { symbol(c"slurm_api_version") }.ok()
}

/// Slurm has had a release each May and November since 23.11, whose interface is 40.
fn release_by_calendar(interface: c_long) -> u32 {
    let half_years = (interface - 39).max(0) as u32;
    let year = 23 + half_years / 2;
    let month = if half_years.is_multiple_of(2) { 5 } else { 11 };
    year << 16 | month << 8
}

/// Slurm installs its plugins beside `libslurmfull.so`, which is where `function` is.
fn release_of_slurms_plugins(function: InterfaceFunction) -> Option<u32> {
    // SAFETY: the structure is plain data, which `dladdr` fills in with a string or null.
    let library = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(function as *const _, &mut found);
        PathBuf::from(slurm::text(found.dli_fname)?)
    };
    let files = std::fs::read_dir(library.parent()?).ok()?;
    let mut names = files.flatten().map(|file| file.file_name());
    let hash_plugin = names.find(|name| {
        let name = name.as_encoded_bytes();
        name.starts_with(b"hash_") && name.ends_with(b".so")
    })?;
    let path =
        CString::new(library.with_file_name(hash_plugin).into_os_string().into_vec()).ok()?;
    // SAFETY: Slurm looks at its plugins in the same way, and the symbol has 32 bits in all of them.
    unsafe {
        let plugin = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY);
        if plugin.is_null() {
            return None;
        }
        let release =
            libc::dlsym(plugin, c"plugin_version".as_ptr()).cast::<u32>().as_ref().copied();
        libc::dlclose(plugin);
        release
    }
}
