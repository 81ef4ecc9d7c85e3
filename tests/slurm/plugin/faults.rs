//! Tests of an administrator's mistakes in setting up steprun's SPANK plugin. Such a mistake must
//! stop neither a step nor one of Slurm's daemons.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use support::managers::Job;
use support::slurm::SLURM;
use support::{Outcome, Run, eventually};

use super::{CONFIG, assert_no_step_is_left, shell, with_plugin, with_plugin_line};

const REFUSING: &str = "required steprun.so on_error=refuse";
const WRONG_BINDING: &str = "srun --gpu-bind=map_gpu:0,5 echo started";

/// Stands in for the syslog daemon, which the guest lacks.
struct Syslog(UnixDatagram);

impl Syslog {
    fn listen() -> Self {
        let _ = fs::remove_file("/dev/log");
        let socket = UnixDatagram::bind("/dev/log").unwrap();
        socket.set_nonblocking(true).unwrap();
        shell("chmod 666 /dev/log");
        Self(socket)
    }

    /// Returns the messages that steprun's SPANK plugin has sent to syslog since the last call. The
    /// explanation after a message's colon is cut off.
    fn take(&self) -> Vec<String> {
        let mut messages = Vec::new();
        let mut bytes = [0; 2048];
        while let Ok(length) = self.0.recv(&mut bytes) {
            let message = String::from_utf8_lossy(&bytes[..length]);
            if message.contains(" steprun[") {
                messages.push(message.split(": ").nth(1).unwrap().to_owned());
            }
        }
        messages
    }
}

/// A shell command that runs when this value is dropped, to repair the guest for the next test.
struct Undo(&'static str);

impl Drop for Undo {
    fn drop(&mut self) {
        Command::new("sh").args(["-c", self.0]).run();
    }
}

fn job() -> Job {
    SLURM.job("alice", "-n2 -c2 --gres=gpu:v100:2")
}

#[track_caller]
fn assert_runs_with_warning(job: &Job, cause: &str) {
    let step = job.run("srun hostname").prints(&["guest", "guest"]);
    step.says(&["steprun: warning: on guest, ", cause]);
}

fn check() -> Outcome {
    Command::new("/usr/bin/stepctl").arg("check").run()
}

#[test]
#[ignore = "needs a guest for the plugin's faults"]
fn with_a_broken_config_steps_run_and_their_bindings_are_checked() {
    with_plugin("gres.inherits = 'none'");
    let job = job();
    assert_runs_with_warning(&job, "config.toml, line 1: unknown key gres.inherits");
    job.run(WRONG_BINDING).is_refused(&["GPU 5 is out of range"]);
    check().exits(125);
    with_plugin_line(REFUSING, "gres.inherits = 'none'");
    job.run("srun hostname").is_refused(&["error: on guest, ", "unknown key gres.inherits"]);

    with_plugin_line("optional steprun.so", "");
    check().succeeds();
    let _undo = Undo("chmod 644 /etc/steprun/config.toml");
    shell(&format!("chmod 600 {CONFIG}"));
    assert_runs_with_warning(&job, "Permission denied");
    assert!(check().exits(1).stdout.contains("users cannot read /etc/steprun/config.toml"));
}

#[test]
#[ignore = "needs a guest for the plugin's faults"]
fn with_no_stepctl_steps_run_and_those_of_steprun_are_left_alone() {
    with_plugin("");
    let job = job();
    let _undo = Undo("mv /usr/bin/stepctl.away /usr/bin/stepctl");
    shell("mv /usr/bin/stepctl /usr/bin/stepctl.away");
    assert_runs_with_warning(&job, "cannot run /usr/bin/stepctl");
    with_plugin_line(REFUSING, "");
    job.run("srun hostname").is_refused(&["error: on guest, cannot run /usr/bin/stepctl"]);
    let marked = format!("{}=1 srun hostname", steprun::multinode::outer::SrunHandoff::VARIABLE);
    assert_eq!(job.run(&marked).prints(&["guest", "guest"]).stderr, "");

    with_plugin_line("required steprun.so stepctl=/bin/true on_eror=refuse", "");
    assert_runs_with_warning(&job, "the unknown word \"on_eror=refuse\"");
}

/// Patches Slurm's library to report API version 99, which no release has, so that the plugin
/// cannot tell which release this is.
fn disguise_slurm() -> Undo {
    const LIBRARY: &str = "/usr/lib/x86_64-linux-gnu/slurm-wlm/libslurmfull.so";
    // The x86-64 code of the whole function `slurm_api_version`, which returns 42 << 16.
    const FUNCTION: [u8; 6] = [0xb8, 0, 0, 42, 0, 0xc3];
    let mut bytes = fs::read(LIBRARY).unwrap();
    let at = bytes.windows(FUNCTION.len()).position(|code| code == FUNCTION).unwrap();
    bytes[at + 3] = 99;
    fs::write(format!("{LIBRARY}.new"), bytes).unwrap();
    shell(&format!("mv {LIBRARY} {LIBRARY}.real; mv {LIBRARY}.new {LIBRARY}"));
    Undo("cd /usr/lib/x86_64-linux-gnu/slurm-wlm; mv libslurmfull.so.real libslurmfull.so")
}

fn restart_slurmd() {
    let pid = fs::read_to_string("/run/slurmd-guest.pid").unwrap();
    shell(&format!("kill {pid}"));
    let command_line = format!("/proc/{}/cmdline", pid.trim());
    eventually("slurmd ends", || fs::read(&command_line).unwrap_or_default().is_empty());
    shell("slurmd </dev/null >/dev/null 2>&1");
    eventually("slurmd answers", || {
        Command::new("scontrol").args(["show", "slurmd"]).run().stdout.contains("Slurmd PID")
    });
}

#[test]
#[ignore = "needs a guest for the plugin's faults"]
fn under_an_unknown_release_slurmd_starts_and_steps_run() {
    with_plugin("");
    let _undo = disguise_slurm();
    // Even with `on_error=refuse`, a missing `stepctl` and a broken config, `slurmd` and `sbatch`
    // must still work.
    with_plugin_line(&format!("{REFUSING} stepctl=/missing"), "gres.inherits = 'none'");
    restart_slurmd();
    let job = job();
    let cause = "steprun.so knows Slurm 23.11 to 26.11, and this is another release";
    job.run("srun hostname").is_refused(&[cause]);
    with_plugin("");
    assert_runs_with_warning(&job, cause);
    job.run(WRONG_BINDING).is_refused(&["GPU 5 is out of range"]);
    assert_no_step_is_left(&job);
}

fn logged_line(job: &Job, verdict: &str, kind: &str) -> [String; 1] {
    [format!("{verdict} job={} user=alice kind={kind}", job.id)]
}

#[test]
#[ignore = "needs a guest for the plugin's faults"]
fn each_refusal_is_logged_once_with_its_job_user_and_kind() {
    with_plugin("gres.inherit = 'require'");
    let job = job();
    let syslog = Syslog::listen();
    job.run("srun true").is_refused(&["must say which GPUs"]);
    assert_eq!(syslog.take(), logged_line(&job, "refused", "gpus_unstated"));
    job.run("srun --gres=gpu:2 true").succeeds();
    assert_eq!(syslog.take(), [""; 0]);

    with_plugin("");
    // `srun` runs outside the job here, so only steprun's SPANK plugin on the compute node can tell
    // that the GPU binding is wrong.
    let outside = format!(
        "runuser -u alice -- srun --chdir=/ --jobid={} -n2 --gpu-bind=map_gpu:0,7 true",
        job.id
    );
    Command::new("sh").args(["-c", &outside]).run().is_refused(&["GPU 7 is out of range"]);
    assert_eq!(syslog.take(), logged_line(&job, "refused", "bad_gpu_binding"));

    with_plugin("gres.inherits = 'none'");
    job.run("srun true").succeeds();
    assert_eq!(syslog.take(), logged_line(&job, "allowed", "site_fault"));
    with_plugin_line(&format!("{REFUSING} stepctl=/missing"), "");
    job.run("srun true").is_refused(&["cannot run /missing"]);
    assert_eq!(syslog.take(), logged_line(&job, "refused", "site_fault"));
}

#[test]
#[ignore = "needs a guest for the plugin's faults"]
fn a_health_check_does_not_judge_the_nodes_steps_by_its_own_cgroup() {
    with_plugin("memory.per_cpu = '100M'\nconfine.required = true");
    // Run `stepctl check` in a cgroup like a daemon's, whose parent enables no controller for it.
    let script = "cd /sys/fs/cgroup; mkdir -p checks/daemon; echo $$ >checks/daemon/cgroup.procs
        /usr/bin/stepctl check";
    let said = shell(script).stdout;
    assert!(said.contains("memory   advisory") && said.contains("devices  enforced"), "{said}");
}
