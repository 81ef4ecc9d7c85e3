//! Gives a test a PID namespace of its own, so that its signals cannot reach anything else.

use std::process::Command;

/// The environment variable that is set when a test is run again inside its own PID namespace.
const INSIDE: &str = "STEPRUN_TEST_ISOLATED";

/// Runs the calling test again, alone in a new PID namespace, and there runs `body`.
pub fn isolated(body: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        return body();
    }
    let test = std::thread::current().name().expect("tests run on named threads").to_owned();
    if !unshare().arg("true").output().is_ok_and(|output| output.status.success()) {
        return crate::skip(&format!(
            "{test}: needs `unshare` and the right to make a PID namespace"
        ));
    }
    // The shell is the new PID namespace's init, and reaps orphans.
    let output = unshare()
        .args(["sh", "-c", "\"$@\"; exit $?", "sh"])
        .arg(std::env::current_exe().unwrap())
        .args([&test, "--exact", "--include-ignored", "--nocapture"])
        .env(INSIDE, "1")
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
    // Print the output of the test's run in its PID namespace, without the status lines that Rust's
    // test harness added in that run.
    for line in said.lines() {
        if !line.is_empty() && !line.starts_with("test ") && !line.starts_with("running ") {
            println!("{line}");
        }
    }
}

/// Returns the start of a command line that runs a program in a new PID namespace.
fn unshare() -> Command {
    let mut command = Command::new("unshare");
    if !crate::is_root() {
        command.args(["--user", "--map-current-user"]);
    }
    command.args(["--pid", "--fork", "--kill-child", "--mount-proc"]);
    // Under a shell's `&` or `nohup`, some of the signals that the tests send would be ignored.
    command.args(["env", "--default-signal"]);
    command
}
