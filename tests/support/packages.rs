//! Installs steprun's Debian packages in the tests' virtual machine.

use std::fs;
use std::process::Command;
use std::sync::OnceLock;

use crate::{Outcome, Run, project};

/// The path of the machine-wide config, which the package installs.
pub const CONFIG: &str = "/etc/steprun/config.toml";

/// Runs a script as the guest's root, with only installed programs on its `PATH`, and asserts that
/// it succeeds.
pub fn shell(script: &str) -> Outcome {
    Command::new("sh").args(["-ec", script]).env("PATH", "/usr/sbin:/usr/bin").run().succeeds()
}

/// Writes `keys` to the machine-wide config, before the virtual machine's own list of GPUs. The
/// first call also installs steprun's packages, starts `steprun-helper` and runs the shell command
/// `hook`.
pub fn install(hook: &str, keys: &str) {
    static GPUS: OnceLock<String> = OnceLock::new();
    let gpus = GPUS.get_or_init(|| {
        let gpus = fs::read_to_string(CONFIG).unwrap_or_default();
        shell(&format!(
            "dpkg --force-confold --install {:?}/*.deb
             setsid steprun-helper --listen /run/steprun-helper.sock \
                 $(printf ' --device /dev/gpu%s' 0 1 2 3) <&- >&- 2>&- &
             {hook}",
            project("target/debug-package")
        ));
        gpus
    });
    fs::write(CONFIG, format!("{keys}\n{gpus}")).unwrap();
}

/// Waits until no cgroup that steprun made is left anywhere in the guest.
pub fn assert_no_cgroup_is_left() {
    let find = "find /sys/fs/cgroup -name 'steprun[-.]*' || :";
    crate::eventually("our cgroups go", || shell(find).stdout.is_empty());
}
