//! Provides the fixtures and assertions that several fuzz targets share.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use clap::{Args, Command, FromArgMatches};
use nix::sys::memfd::{MFdFlags, memfd_create};
use steprun::spec::PlacementFlags;
use steprun_discover::machine::Machine;

/// Five nodes with the same CPUs and different GPUs: NVIDIA cards, AMD cards, Intel tiles, MIG
/// instances, and a mixture of vendors.
pub static NODES: LazyLock<[Machine; 5]> = LazyLock::new(|| {
    [
        r#"{"pci": "04:00.0", "type": "v100", "uuid": "GPU-a0", "cpus": "0-1,4-5"},
           {"pci": "05:00.0", "type": "v100", "uuid": "GPU-a1", "cpus": "0-1,4-5"},
           {"pci": "84:00.0", "type": "v100", "uuid": "GPU-b0", "cpus": "2-3,6-7"},
           {"pci": "85:00.0", "type": "a100", "uuid": "GPU-b1", "cpus": "2-3,6-7"}"#,
        r#"{"vendor": "amd", "order": 2, "uuid": "GPU-a0"}, {"vendor": "amd", "order": 0},
           {"vendor": "amd", "order": 1, "uuid": "GPU-b0"}"#,
        r#"{"vendor": "intel", "pci": "04:00.0", "part": {"tile": 0}},
           {"vendor": "intel", "pci": "04:00.0", "part": {"tile": 1}},
           {"vendor": "intel", "pci": "05:00.0"}"#,
        r#"{"pci": "04:00.0", "part": {"mig": {"gi": 1, "ci": 0}}, "uuid": "MIG-a0"},
           {"pci": "04:00.0", "part": {"mig": {"gi": 2, "ci": 0}}, "uuid": "MIG-a1"},
           {"pci": "05:00.0", "uuid": "GPU-b0"}"#,
        r#"{"model": "A"}, {"model": "B"}, {"vendor": "amd"}, {"vendor": "intel"}"#,
    ]
    .map(node_with)
});

/// Returns a node with two sockets of two cores of two threads, and with these GPUs in JSON.
fn node_with(gpus: &str) -> Machine {
    let text = format!(
        r#"{{"memory": "64G", "cores": ["0,4", "1,5", "2,6", "3,7"],
            "sockets": ["0-1,4-5", "2-3,6-7"], "gpus": [{gpus}],
            "numa": [{{"id": 0, "cpus": "0-1,4-5"}}, {{"id": 1, "cpus": "2-3,6-7"}}]}}"#
    );
    Machine::parse(&text).unwrap()
}

/// Parses steprun's placement flags from a command line whose words are separated by spaces.
pub fn placement_flags(line: &str) -> PlacementFlags {
    thread_local! {
        static PARSER: RefCell<Command> = {
            let command = Command::new("steprun").no_binary_name(true).args_override_self(true);
            PlacementFlags::augment_args(command).into()
        };
    }
    let words = line.split_whitespace();
    let matches = PARSER.with_borrow_mut(|parser| parser.try_get_matches_from_mut(words));
    PlacementFlags::from_arg_matches(&matches.unwrap()).unwrap()
}

/// Writes `contents` to a file that exists only in memory, and returns the file's path. Every call
/// reuses the same file.
pub fn file_with(contents: &[u8]) -> String {
    static FILE: LazyLock<File> =
        LazyLock::new(|| memfd_create("input", MFdFlags::MFD_CLOEXEC).unwrap().into());
    FILE.write_all_at(contents, 0).unwrap();
    FILE.set_len(contents.len() as u64).unwrap();
    format!("/proc/self/fd/{}", FILE.as_raw_fd())
}

pub type Variables = Vec<(String, String)>;

/// Parses an input that has lines of `NAME=value` into at most 64 environment variables.
pub fn variables_in(input: &[u8]) -> Variables {
    let text = String::from_utf8_lossy(input);
    let pairs = text.lines().filter_map(|line| line.split_once('=')).take(64);
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

/// Runs `work` with the process's environment replaced by `variables`. The `environ` pointer is
/// swapped, because `setenv` would leak memory for every input.
pub fn with_environment(variables: &Variables, work: impl FnOnce()) {
    unsafe extern "C" {
        static mut environ: *const *const c_char;
    }
    let entries: Vec<CString> = variables
        .iter()
        .filter_map(|(name, value)| CString::new(format!("{name}={value}")).ok())
        .collect();
    let list: Vec<_> =
        entries.iter().map(|entry| entry.as_ptr()).chain([std::ptr::null()]).collect();
    // SAFETY: no other thread reads the environment, the list of variables lives until `environ` is
    // restored, and a panic aborts.
    unsafe {
        let own = environ;
        environ = list.as_ptr();
        work();
        environ = own;
    }
}

/// Asserts that text for the terminal has no control characters except newlines, which would mean
/// that input had reached it unescaped.
#[track_caller]
pub fn assert_printable(text: &str) {
    assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
}
