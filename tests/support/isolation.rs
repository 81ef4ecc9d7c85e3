//! Tests that signal and kill run in a PID namespace of their own.

use std::process::Command;

const INSIDE: &str = "STEPRUN_TEST_ISOLATED";

/// Runs the calling test again, alone in a new PID namespace, and there runs `body`.
pub fn isolated(body: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        return body();
    }
    let test = std::thread::current().name().expect("tests run on named threads").to_owned();
    if !unshare().arg("true").output().is_ok_and(|output| output.status.success()) {
        return super::skip(&format!(
            "{test}: needs `unshare` and the right to make a PID namespace"
        ));
    }
    // The shell is the namespace's init, and reaps orphans.
    let output = unshare()
        .args(["sh", "-c", "\"$@\"; exit $?", "sh"])
        .arg(std::env::current_exe().unwrap())
        .args([&test, "--exact", "--include-ignored", "--nocapture"])
        .env(INSIDE, "1")
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
    // What the test itself printed, without the inner harness's lines.
    let is_harness =
        |line: &&str| line.is_empty() || line.starts_with("test ") || line.starts_with("running ");
    said.lines().filter(|line| !is_harness(line)).for_each(|line| println!("{line}"));
}

fn unshare() -> Command {
    let mut command = Command::new("unshare");
    if !super::is_root() {
        command.args(["--user", "--map-current-user"]);
    }
    command.args(["--pid", "--fork", "--kill-child", "--mount-proc"]);
    // A shell's `&` and `nohup` leave signals ignored that these tests send.
    command.args(["env", "--default-signal"]);
    command
}
