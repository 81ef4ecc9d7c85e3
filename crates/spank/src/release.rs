//! Finds out which release of Slurm has loaded the plugin.
//!
//! Slurm loads a plugin only if the plugin's `plugin_version` is Slurm's own release, and a
//! `required` plugin that does not load stops `slurmd`. So the plugin sets that symbol while it is
//! being loaded, to whatever release it finds itself in. In Slurm's daemons that runs as root.

use std::ffi::{CString, c_long};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::slurm::{self, symbol};

/// The API versions of the Slurm releases whose source the plugin has been checked against. Each
/// release of Slurm raises its API version by one.
const KNOWN_INTERFACES: RangeInclusive<c_long> = 40..=46;
const KNOWN_RELEASES: &str = "23.11 to 26.11";

// Slurm identifies a plugin by four exported symbols, of which `plugin_name` is the first.
#[unsafe(export_name = "plugin_name")]
static NAME: [u8; 8] = *b"steprun\0";
#[unsafe(export_name = "plugin_type")]
static KIND: [u8; 6] = *b"spank\0";
#[unsafe(export_name = "spank_plugin_version")]
static OWN_VERSION: u32 = 1;
/// The Slurm release that the plugin claims to be built for: its year, month and patch level, in a
/// byte each. Slurm ignores the patch level.
#[unsafe(export_name = "plugin_version")]
static RELEASE: AtomicU32 = AtomicU32::new(0);

/// Has the dynamic loader call [`set_release`] inside `dlopen`, before Slurm reads `plugin_version`.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = set_release;

/// The type of `slurm_api_version`, which returns the API version in the bits from 16 up.
type InterfaceFunction = extern "C" fn() -> c_long;

extern "C" fn set_release() {
    let Some(function) = interface_function() else { return };
    let interface = function() >> 16;
    let mut release = release_by_calendar(interface);
    if !KNOWN_INTERFACES.contains(&interface) {
        // The release is computed from the API version, assuming two releases a year. A later Slurm
        // may not keep to that, so its release is read from one of its own plugins.
        release = release_of_slurms_plugins(function).unwrap_or(release);
    }
    RELEASE.store(release, Ordering::Relaxed);
}

/// Fails under a release of Slurm whose private functions may differ from those that the plugin
/// calls.
pub fn ensure_known() -> Result<(), String> {
    let interface = interface_function().map(|function| function() >> 16);
    if interface.is_some_and(|interface| KNOWN_INTERFACES.contains(&interface)) {
        return Ok(());
    }
    Err(format!("steprun.so knows Slurm {KNOWN_RELEASES}, and this is another release"))
}

fn interface_function() -> Option<InterfaceFunction> {
    // SAFETY: `slurm_api_version` is public, and has this signature in every release.
    unsafe { symbol(c"slurm_api_version") }.ok()
}

/// Returns the release that has the API version `interface`, in the form of `plugin_version`. Slurm
/// has had a release each May and November since 23.11, whose API version is 40.
fn release_by_calendar(interface: c_long) -> u32 {
    let half_years = (interface - 39).max(0) as u32;
    let year = 23 + half_years / 2;
    let month = if half_years.is_multiple_of(2) { 5 } else { 11 };
    year << 16 | month << 8
}

/// Returns the `plugin_version` of one of Slurm's own plugins, a `hash_*.so`.
///
/// The plugin is taken from the directory of `libslurmfull.so`, the library that has `function`.
/// Slurm already runs code from that directory, so loading one more file trusts nothing new.
fn release_of_slurms_plugins(function: InterfaceFunction) -> Option<u32> {
    // SAFETY: `Dl_info` is plain data, in which `dladdr` sets `dli_fname` to a C string or null.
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
    // SAFETY: Slurm loads its plugins in the same way, and `plugin_version` has 32 bits in each.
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
