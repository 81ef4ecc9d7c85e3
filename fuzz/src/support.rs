//! What several targets need.

use std::ffi::{CString, c_char};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use nix::sys::memfd::{MFdFlags, memfd_create};
use steprun_discover::machine::Machine;

/// Two sockets with SMT, and GPUs of each vendor and kind.
pub static NODES: LazyLock<[Machine; 5]> = LazyLock::new(|| {
    let with = |gpus: &str| {
        let text = format!(
            r#"{{"memory": "64G", "cores": ["0,4", "1,5", "2,6", "3,7"],
                "sockets": ["0-1,4-5", "2-3,6-7"], "gpus": [{gpus}],
                "numa": [{{"id": 0, "cpus": "0-1,4-5"}}, {{"id": 1, "cpus": "2-3,6-7"}}]}}"#
        );
        Machine::parse(&text).unwrap()
    };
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
    .map(with)
});

/// The path of a file that is only in memory, and now holds `contents`.
pub fn file_with(contents: &[u8]) -> String {
    static FILE: LazyLock<File> =
        LazyLock::new(|| memfd_create("input", MFdFlags::MFD_CLOEXEC).unwrap().into());
    FILE.write_all_at(contents, 0).unwrap();
    FILE.set_len(contents.len() as u64).unwrap();
    format!("/proc/self/fd/{}", FILE.as_raw_fd())
}

pub type Variables = Vec<(String, String)>;

/// Lines of `NAME=value`.
pub fn variables_in(input: &[u8]) -> Variables {
    let text = String::from_utf8_lossy(input);
    let pairs = text.lines().filter_map(|line| line.split_once('=')).take(64);
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

/// Runs `work` with no other variables. `setenv` would never free them.
pub fn with_environment(variables: &Variables, work: impl FnOnce()) {
    unsafe extern "C" {
        static mut environ: *const *const c_char;
    }
    let entry = |(name, value): &(String, String)| CString::new(format!("{name}={value}")).ok();
    let entries: Vec<CString> = variables.iter().filter_map(entry).collect();
    let list: Vec<_> = entries.iter().map(|it| it.as_ptr()).chain([std::ptr::null()]).collect();
    // SAFETY: no other thread reads the environment, the list outlives its use, and a panic aborts.
    unsafe {
        let own = environ;
        environ = list.as_ptr();
        work();
        environ = own;
    }
}

/// Input must not reach a terminal as control characters.
#[track_caller]
pub fn assert_printable(text: &str) {
    assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
}
