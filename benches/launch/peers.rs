//! Measures how long steprun takes to launch tasks, against other programs that launch tasks.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use serde_json::json;
use support::machine::Machine;
use support::{Helper, NOBODY, Run, Site, programs, project};

use crate::compare::{compare, compare_with_pauses};
use crate::ourselves;

/// The program that every timed launch runs. It is named by its path, so that no search of `PATH`
/// is timed.
const TRUE: &str = "/usr/bin/true";
const CONFINED: &str = "-c1 --gres=gpu:1";

fn command(site: &Site, line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = site.command(words.next().unwrap());
    command.args(words);
    command
}

fn taskset(site: &Site) -> Command {
    command(site, &format!("/usr/bin/taskset -c 0 {TRUE}"))
}

/// Returns a command that runs steprun from a copy of its binary in the test directory. In a
/// virtual machine, the build directory is a slow shared mount, while the programs that steprun is
/// compared with are on the local disk.
fn installed(site: &Site, words: &str) -> Command {
    let program = site.path("bin/steprun");
    if !program.exists() {
        site.install_programs();
    }
    command(site, &format!("{} {words}", program.display()))
}

/// Returns a steprun command as a user would run it: with no config, the node discovered, and the
/// default state directory.
fn plain(site: &Site, words: &str) -> Command {
    let mut step = installed(site, words);
    step.env_remove("STEPRUN_CONFIG");
    step
}

/// Returns a test setup whose steps are confined by cgroups and which has two fake GPUs. Also
/// returns its state directory, which is in memory as `/run/steprun` is.
pub fn confined_site() -> (Site, tempfile::TempDir) {
    let ledger = tempfile::tempdir_in("/dev/shm").unwrap();
    let site =
        Site::confined().with_device_files(2).set("state_dir", &format!("{:?}", ledger.path()));
    let enforced =
        site.steprun(&format!("{CONFINED} --dry-run --json")).run().json()["enforced"].clone();
    assert!(enforced["cpus"] == true && enforced["devices"] == "step", "{enforced}");
    (site, ledger)
}

pub fn one_task() {
    let site = Site::new();
    let ours = &mut plain(&site, TRUE);
    compare("one task / taskset", "-", 2000, ours, &mut taskset(&site));
    compare(
        "for scale, true alone / taskset",
        "-",
        2000,
        &mut command(&site, TRUE),
        &mut taskset(&site),
    );
    compare(
        "for scale, time true / taskset",
        "-",
        2000,
        &mut command(&site, &format!("/usr/bin/time -o /dev/null {TRUE}")),
        &mut taskset(&site),
    );
    let peers = [
        ("hwloc-bind", "/usr/bin/hwloc-bind pu:0 --"),
        ("MPICH's mpirun", "/usr/bin/mpirun.mpich -hosts localhost -iface lo -n 1"),
        (
            "Open MPI's mpirun",
            "/usr/bin/mpirun.openmpi --allow-run-as-root --mca oob_tcp_if_include lo -n 1",
        ),
    ];
    for (name, line) in peers {
        compare(
            &format!("one task / {name}"),
            "-",
            30,
            ours,
            &mut command(&site, &format!("{line} {TRUE}")),
        );
    }
}

/// Times a launch against the same launch by the last release, which `benches/run` has built.
///
/// The first launch has no config and uses the default state directory, as a user's would. For the
/// launch that is confined by cgroups, each of the two builds has a config and a state directory of
/// its own.
pub fn against_the_last_release() {
    let release = project("target/last-release/target/release/steprun");
    for (what, flags) in [("one task", ""), ("one confined task", CONFINED)] {
        let (our_site, _our_ledger) = confined_site();
        let (their_site, _their_ledger) = confined_site();
        their_site.install_programs();
        std::fs::copy(&release, their_site.path("bin/steprun")).unwrap();
        let ours = &mut installed(&our_site, &format!("{flags} {TRUE}"));
        let theirs = &mut installed(&their_site, &format!("{flags} {TRUE}"));
        if flags.is_empty() {
            for step in [&mut *ours, &mut *theirs] {
                step.env_remove("STEPRUN_CONFIG");
            }
        }
        compare(&format!("{what} / the last release"), "1", 2000, ours, theirs);
    }
}

pub fn one_confined_task() {
    let (site, _ledger) = confined_site();
    compare(
        "one confined task / taskset",
        "-",
        500,
        &mut installed(&site, &format!("{CONFINED} {TRUE}")),
        &mut taskset(&site),
    );
}

/// Runs this program again, in a mount namespace where `/sys` shows 2 sockets of 64 cores with 2
/// threads each.
pub fn on_a_large_node() {
    let machine = Machine::new(2, 64, 2);
    let mount = "mount --no-mtab --rbind root/sys/devices/system /sys/devices/system";
    print!(
        "{}",
        machine.live(&format!("{mount}; {} in-large-node", ourselves())).run().succeeds().stdout
    );
}

pub fn in_a_large_node() {
    let site = Site::new();
    compare(
        "one task, 256 CPUs / taskset",
        "-",
        1000,
        &mut plain(&site, TRUE),
        &mut taskset(&site),
    );
}

/// Returns a confined step of the user `nobody`, after checking that `steprun-helper`, the service
/// of root's that makes cgroups, really confines it.
fn users_step(site: &Site) -> Command {
    let mut step = installed(site, &format!("{CONFINED} {TRUE}"));
    let mut dry_run = installed(site, &format!("{CONFINED} --dry-run --json"));
    let enforced = dry_run.uid(NOBODY).run().json()["enforced"].clone();
    assert!(enforced["cpus"] == true && enforced["devices"] == "step", "{enforced}");
    step.uid(NOBODY);
    step
}

fn site_with_helper() -> (Site, tempfile::TempDir, Helper) {
    let (site, ledger) = confined_site();
    std::fs::set_permissions(ledger.path(), PermissionsExt::from_mode(0o1777)).unwrap();
    let site = site.with_helper_socket();
    let helper = site.start_helper();
    (site, ledger, helper)
}

pub fn through_the_helper() {
    let (site, _ledger, _helper) = site_with_helper();
    let ours = &mut users_step(&site);
    let theirs = &mut taskset(&site);
    theirs.uid(NOBODY);
    compare("a user's confined task / taskset", "-", 500, ours, theirs);
    // A confined launch is also timed with a pause before each run, because after a pause the
    // kernel's first move of a process between cgroups waits for an RCU grace period.
    compare_with_pauses(
        Duration::from_millis(100),
        "the same, after a pause / taskset",
        "-",
        50,
        ours,
        theirs,
    );
}

pub fn in_a_guest_with_systemd() {
    let (site, _ledger, _helper) = site_with_helper();
    let scope = format!(
        "/usr/bin/systemd-run --scope --quiet -p AllowedCPUs=0 -p DevicePolicy=closed {TRUE}"
    );
    let ours = &mut users_step(&site);
    let theirs = &mut command(&site, &scope);
    compare("a user's confined task / systemd-run --scope", "1", 20, ours, theirs);
}

/// Times whole MPI programs, from `MPI_Init` through an all-reduce to `MPI_Finalize`, against each
/// MPI library's own `mpirun` or `mpiexec`.
pub fn mpi_programs() {
    let site = Site::new();
    for (mpi, flags) in [
        ("mpich", "-hosts localhost -iface lo"),
        ("openmpi", "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo"),
    ] {
        let program = project("target/mpi").join(mpi).display().to_string();
        let ours = &mut plain(&site, &format!("-Q -O --cpu-bind=none -n4 {program}"));
        let theirs = &mut command(&site, &format!("/usr/bin/mpirun.{mpi} {flags} -n 4 {program}"));
        for command in [&mut *ours, &mut *theirs] {
            command.env("UCX_TLS", "self,posix").env("OMPI_MCA_pml", "ob1");
            command.env("OMPI_MCA_btl", "self,vader").env("OMPI_MCA_mpi_yield_when_idle", "1");
        }
        compare(&format!("4 ranks / {mpi}'s mpirun"), "1", 40, ours, theirs);
    }
}

pub fn many_tasks() {
    let site = Site::new();
    compare(
        "256 tasks / bare loop",
        "1.25",
        40,
        &mut plain(&site, &format!("-O -n256 {TRUE}")),
        &mut command(&site, &format!("{} bare-loop 256", ourselves())),
    );
    compare(
        "2,560 tasks / 256 tasks",
        "12",
        9,
        &mut plain(&site, &format!("-O -n2560 {TRUE}")),
        &mut plain(&site, &format!("-O -n256 {TRUE}")),
    );
}

/// A baseline that does the least that any task launcher could do: `posix_spawn` each task, and
/// then wait for each.
pub fn bare_loop(count: usize) {
    let mut task = Command::new(TRUE);
    let children: Vec<_> = (0..count).map(|_| task.spawn().unwrap()).collect();
    for mut child in children {
        assert!(child.wait().unwrap().success());
    }
}

pub fn output() {
    let site = Site::new();
    site.write("lines", format!("{}\n", "x".repeat(79)).repeat(250_000));
    let cat = format!("/usr/bin/cat {}", "lines ".repeat(20));
    compare(
        "400 MB, labelled / cat",
        "2",
        15,
        &mut plain(&site, &format!("-l {cat}")),
        &mut command(&site, &cat),
    );
    compare(
        "400 MB, unlabelled / cat",
        "1",
        15,
        &mut plain(&site, &cat),
        &mut command(&site, &cat),
    );
}

/// Compares steprun with the programs that need a machine of their own, and so run in a virtual
/// machine.
pub fn in_the_guest() {
    let (site, _ledger) = confined_site();
    let ours = &mut installed(&site, &format!("{CONFINED} {TRUE}"));
    compare("one confined task / taskset", "-", 50, ours, &mut taskset(&site));
    // steprun is timed against the smallest OCI container that has a cpuset and a device filter.
    let container = json!({
        "ociVersion": "1.0.0", "root": {"path": "root"},
        "process": {"args": [TRUE], "cwd": "/", "user": {"uid": 0, "gid": 0}},
        "mounts": [{"destination": "/proc", "type": "proc"}, {"destination": "/dev", "type": "tmpfs"},
                   {"destination": "/usr", "source": "/usr", "options": ["rbind"]}],
        "linux": {"namespaces": [{"type": "mount"}],
                  "resources": {"cpu": {"cpus": "0"}, "devices": [{"allow": false, "access": "rwm"}]}}});
    site.write("config.json", container.to_string());
    site.shell("mkdir root && ln -s usr/lib usr/lib64 root").run().succeeds();
    compare(
        "one confined task / crun run",
        "1",
        30,
        ours,
        &mut command(&site, "/usr/bin/crun run --no-pivot bench"),
    );

    let plugin = programs().join("libsteprun_spank.so");
    site.command("cp").arg(plugin).arg("bin/steprun.so").run().succeeds();
    let script = format!("{} in-job {}", ourselves(), site.path("bin").display());
    let mut job = site.command("sbatch");
    job.env_remove("STEPRUN_CONFIG").args([
        "--wait",
        "-n2",
        "--gres=gpu:v100:2",
        "-o",
        "job",
        "--wrap",
        &script,
    ]);
    let outcome = job.run();
    print!("{}", site.read("job"));
    outcome.succeeds();
}

fn step_of(launcher: &str, flags: &str) -> Command {
    let mut step = Command::new(launcher);
    step.args(flags.split(' ')).arg(TRUE).stdin(std::process::Stdio::null());
    step
}

/// Returns a command that writes `line` to `plugstack.conf` and then runs `srun`. No restart is
/// needed, since both `srun` and `slurmstepd` read that file for each step.
fn with_plugins(line: &str, flags: &str) -> Command {
    let script = format!("echo {line} >/etc/slurm/plugstack.conf; exec srun {flags} {TRUE}");
    let mut step = Command::new("sh");
    step.args(["-c", &script]).stdin(std::process::Stdio::null());
    step
}

/// Compares steprun with `srun`, each starting one step in a Slurm job that is already running.
pub fn in_a_job(bin: &str) {
    let steprun = &format!("{bin}/steprun");
    let pause = Duration::from_secs(1);
    for (ours, theirs, target) in [
        ("-n1", "-n1", "1.3"),
        ("-n1 --gres=gpu:1 --mem=50M", "-n1 --gres=gpu:1 --mem=50M", "1.3"),
        ("-n1 --local", "-n1", "-"),
    ] {
        let name = format!("steprun {ours} / srun");
        let srun = &mut step_of("/usr/bin/srun", theirs);
        compare_with_pauses(pause, &name, target, 20, &mut step_of(steprun, ours), srun);
    }

    let line = &format!("required {bin}/steprun.so stepctl={bin}/stepctl");
    for (name, flags) in [("srun", "-n1"), ("srun with a list", "-n2 --gpu-bind=map_gpu:1,0")] {
        let ours = &mut with_plugins(line, flags);
        let theirs = &mut with_plugins("", flags);
        compare_with_pauses(pause, &format!("{name}, plugin / none"), "1.1", 20, ours, theirs);
    }
}
