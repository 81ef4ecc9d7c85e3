//! Tests of where the state directory is, in which steps record what they reserve, and of how steps
//! cope with garbage, links and a full disk in that directory.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::sys::signal::{Signal, kill};
use nix::sys::stat::Mode;
use nix::unistd::{geteuid, mkfifo};
use support::{NOBODY, Run, Site, isolated, write_locked};

use crate::background::{Step, listed, states, step_files};

/// Returns a test fixture whose state directory every user can write, like an installed
/// `/run/steprun`.
pub fn shared_site(gpus: usize) -> Site {
    let site = Site::new().with_gpus(gpus);
    fs::create_dir(site.path("state")).unwrap();
    fs::set_permissions(site.path("state"), Permissions::from_mode(0o1777)).unwrap();
    site
}

/// Writes and locks a file in the state directory. The file counts as a live step's record while it is open.
pub fn locked(site: &Site, name: &str, contents: impl AsRef<[u8]>) -> File {
    write_locked(&site.write(&format!("state/{name}"), contents))
}

/// Returns a test fixture whose config has no `state_dir`, and mounts empty file systems on `/run`,
/// `/dev/shm` and `/var/tmp`. The calling test must run as root, and inside `isolated`, which
/// provides a mount namespace.
pub fn bare_site(gpus: usize) -> Site {
    let site = Site::new().with_gpus(gpus).of_16g_each();
    let config = site.read("config.toml");
    let kept: Vec<&str> = config.lines().filter(|line| !line.contains("state_dir")).collect();
    site.write("config.toml", kept.join("\n"));
    let mounts = "for place in /run /dev/shm /var/tmp; do mount -t tmpfs own $place || exit; done";
    site.shell(mounts).run().succeeds();
    site
}

fn history(name: &str) -> String {
    format!("state/user-{}/{name}", geteuid())
}

#[test]
fn a_configured_directory_is_made_or_is_an_error() {
    let site = Site::new().set("state_dir", "'/proc/steprun/state'");
    site.steprun("echo").run().is_refused(&["/proc/steprun/state", "state_dir"]);
    let deep = format!("{:?}", site.path("a/b/state"));
    let site = site.set("state_dir", &deep);
    let modes = site.shell("umask 027; steprun -c1 sh -c umask; stat -c %a a/b a/b/state").run();
    modes.prints(&["0027", "755", if geteuid().is_root() { "1777" } else { "700" }]);
    let file = format!("{:?}", site.write("file", ""));
    site.set("state_dir", &file).steprun("echo").run().is_refused(&["Not a directory"]);
}

#[test]
fn a_directory_where_anyone_could_remove_a_record_is_not_taken_quietly() {
    let site = shared_site(0);
    fs::set_permissions(site.path("state"), Permissions::from_mode(0o777)).unwrap();
    site.steprun("true").run().says(&["chmod +t"]).exits(if geteuid().is_root() { 125 } else { 0 });
}

/// Returns file contents that steprun cannot read as a step's record in the state directory: empty,
/// cut short, of a later version, and garbage.
fn spoilt_records(site: &Site) -> Vec<Vec<u8>> {
    let record = site.script("--gres=gpu:1", "cat state/*.holds").run().succeeds().stdout;
    let later = record.replace(r#""version":1"#, r#""version":2"#);
    let texts =
        ["", r#"{"version": 1}"#, &"[".repeat(100_000), &record[..record.len() / 2], &later];
    texts.into_iter().map(Into::into).chain([b"\xff\xfe\0".into()]).collect()
}

#[test]
fn a_live_hold_that_cannot_be_read_keeps_everyone_out_and_is_named() {
    let site = shared_site(2);
    for text in spoilt_records(&site) {
        let record = locked(&site, "node,90,1,1.holds", text);
        record.set_permissions(Permissions::from_mode(0o644)).unwrap();
        let refused = site.steprun("-I --gres=gpu:1 true").run();
        refused.is_refused(&["held by step 90", "state/node,90,1,1.holds", "later version"]);
        site.stepctl("steps").run().succeeds().says(&["node,90,1,1.holds"]);
        site.steprun("true").run().succeeds();
        fs::remove_file(site.path("state/node,90,1,1.holds")).unwrap();
    }
    let record = locked(&site, "node,90,1,1.holds", "");
    record.set_len(1 << 40).unwrap();
    record.set_permissions(Permissions::from_mode(0o644)).unwrap();
    let waiter = Step::waiting(&site, "waiter", "--gres=gpu:1");
    drop(record);
    waiter.started().finish();
    assert_eq!(step_files(&site), [""; 0]);
}

fn record_path(site: &Site, kind: &str, number: usize) -> PathBuf {
    site.path("state").join(format!("node,9{number},1,1.{kind}"))
}

#[test]
fn garbage_that_is_no_live_hold_stops_no_one() {
    let site = shared_site(1);
    let garbage = spoilt_records(&site);
    let mut alive = Vec::new();
    for kind in ["holds", "waits", "runs"] {
        for (at, bytes) in garbage.iter().enumerate() {
            fs::write(record_path(&site, kind, at), bytes).unwrap();
            alive.extend((kind != "holds").then(|| write_locked(&record_path(&site, kind, at))));
        }
        mkfifo(&record_path(&site, kind, 11), Mode::S_IRWXU).unwrap();
        symlink("/dev/zero", record_path(&site, kind, 12)).unwrap();
        symlink(record_path(&site, kind, 13), record_path(&site, kind, 13)).unwrap();
        fs::create_dir(record_path(&site, kind, 14)).unwrap();
    }
    site.steprun("-I --gres=gpu:1 printenv STEPRUN_GPUS").run().prints(&["0"]);
    assert!(listed(&site).is_empty());
}

#[test]
fn a_second_name_for_a_record_neither_frees_nor_doubles_its_hold() {
    let site = shared_site(1);
    let holder = Step::running(&site, "holder", "--gres=gpu:1");
    let real = step_files(&site).into_iter().find(|name| name.ends_with(".holds")).unwrap();
    for alias in ["node,5,1,1.holds".into(), real.replace(",1.", ",01.")] {
        fs::hard_link(site.path("state").join(&real), site.path("state").join(alias)).unwrap();
    }
    assert_eq!(states(&site), "holder:running");
    site.steprun("-I --gres=gpu:1 true").run().is_refused(&["(held by step 0)"]);
    holder.finish();
}

#[test]
fn a_waiter_gets_its_turn_though_the_holders_bell_is_gone() {
    let site = shared_site(1);
    let holder = Step::running(&site, "holder", "--gres=gpu:1");
    let bell = step_files(&site).into_iter().find(|name| name.ends_with(".bell")).unwrap();
    fs::remove_file(site.path("state").join(bell)).unwrap();
    let waiter = Step::waiting(&site, "waiter", "--gres=gpu:1");
    holder.finish();
    waiter.started().finish();
}

#[test]
fn nothing_is_written_through_a_planted_link_or_fifo() {
    let plants: [fn(&Site, &str); 3] = [
        |site, name| symlink(site.path("victims/file"), site.path(name)).unwrap(),
        |site, name| fs::hard_link(site.path("victims/file"), site.path(name)).unwrap(),
        |site, name| mkfifo(&site.path(name), Mode::all()).unwrap(),
    ];
    for plant in plants {
        let site = shared_site(1);
        fs::create_dir(site.path("victims")).unwrap();
        site.write("victims/file", "precious");
        plant(&site, "state/node,steps.count");
        symlink(site.path("victims"), site.path(&format!("state/user-{}", geteuid()))).unwrap();
        for id in ["0", "1"] {
            site.steprun("--gres=gpu:1 printenv STEPRUN_STEP_ID").run().prints(&[id]);
        }
        assert_eq!(site.read("victims/file"), "precious");
        assert_eq!(fs::read_dir(site.path("victims")).unwrap().count(), 1);
        assert_eq!(site.stepctl("usage --json").run().json()["total"]["steps"], 2);
    }
}

#[test]
fn a_locked_or_reset_counter_stops_no_one_and_repeats_no_live_id() {
    let site = shared_site(0);
    let first = Step::running(&site, "first", "");
    site.forget_used_ids();
    let counter = locked(&site, "node,steps.count", "");
    counter.lock().unwrap();
    let directory = File::open(site.path("state")).unwrap();
    directory.lock().unwrap();
    site.steprun("-c1 printenv STEPRUN_STEP_ID").run().prints(&["1"]);
    counter.set_len(1 << 41).unwrap();
    site.forget_used_ids();
    site.steprun("-c1 printenv STEPRUN_STEP_ID").run().prints(&["1"]);
    assert_eq!(first.id(), "0");
    first.finish();
}

#[test]
fn a_file_size_limit_of_nothing_does_not_kill_the_launcher() {
    let site = Site::new();
    site.shell("ulimit -f 0; steprun echo ran").run().prints(&["ran"]).says(&["not recorded"]);
    site.shell("ulimit -f 0; steprun -c1 echo ran").run().is_refused(&["ulimit -f"]);
}

/// Writes an allocation file for the job with this id, and returns the flag that names the file.
fn write_allocation(site: &Site, job: &str) -> String {
    site.write(&format!("{job}.json"), format!(r#"{{"job": "{job}"}}"#));
    format!("--allocation {job}.json")
}

#[test]
fn the_files_of_long_finished_jobs_are_removed() {
    let site = Site::new();
    for job in ["old", "recent", "long"] {
        site.steprun(&write_allocation(&site, job)).arg("true").run().succeeds();
    }
    let long = Step::running(&site, "long", &write_allocation(&site, "long"));
    let last_month = SystemTime::now() - Duration::from_secs(30 * 24 * 3600);
    for entry in fs::read_dir(site.path(&history(""))).unwrap().map(Result::unwrap) {
        if !entry.file_name().to_str().unwrap().contains("recent") {
            File::open(entry.path()).unwrap().set_modified(last_month).unwrap();
        }
    }
    site.steprun(&write_allocation(&site, "new")).arg("true").run().succeeds();
    for (job, steps) in [("old", 0), ("recent", 1), ("long", 1), ("new", 1)] {
        let usage = site.stepctl(&format!("usage --json --job {job}")).run().json();
        assert_eq!(usage["total"]["steps"], steps, "{job}");
    }
    long.finish();
}

#[test]
#[ignore = "needs root"]
fn one_user_needs_no_set_up_whatever_tmpdir_says() {
    isolated(|| {
        let site = bare_site(1);
        let holder = Step::running(&site, "holder", "--gres=gpu:1");
        let mut elsewhere = site.steprun("-I --gres=gpu:1 true");
        elsewhere.envs(["TMPDIR", "XDG_RUNTIME_DIR", "HOME"].map(|name| (name, site.path(""))));
        elsewhere.run().is_refused(&["held by step 0"]);
        assert!(!Path::new("/run/steprun").exists());
        assert!(site.stepctl("check").run().stdout.contains("shared"));
        holder.finish();
    });
}

#[test]
#[ignore = "needs root"]
fn the_installed_directory_is_used_when_it_is_there() {
    isolated(|| {
        let site = bare_site(1);
        site.shell("install -d -m 1777 /run/steprun").run().succeeds();
        let listing = site.steprun("--gres=gpu:1 ls /run/steprun /dev/shm").run().succeeds();
        assert!(listing.stdout.starts_with("/dev/shm:\n\n"), "{listing:?}");
        assert!(listing.stdout.contains(".holds"), "{listing:?}");
    });
}

#[test]
#[ignore = "needs root"]
fn steps_from_before_and_after_an_installation_exclude_each_other() {
    isolated(|| {
        let site = bare_site(1);
        let holder = Step::running(&site, "holder", "--gres=gpu:1");
        let before = Step::waiting(&site, "before", "--gres=gpu:1");
        site.shell("install -d -m 1777 /run/steprun").run().succeeds();
        let after = Step::waiting(&site, "after", "--gres=gpu:1");
        holder.finish();
        let before = before.started();
        assert_eq!(states(&site), "before:running after:waiting");
        before.finish();
        after.started().finish();
    });
}

#[test]
#[ignore = "needs root"]
fn a_hold_stands_when_its_record_goes_and_another_kind_of_directory_comes_into_use() {
    isolated(|| {
        let install = "install -d -m 1777 /run/steprun";
        for (before, change) in [
            (install, "rm -r /run/steprun".to_owned()),
            ("true", format!("{install}; rm -r /dev/shm/*")),
        ] {
            let site = bare_site(1);
            site.shell(before).run().succeeds();
            let holder = Step::running(&site, "holder", "--gres=gpu:1");
            // The first step's supervisor, `stepkeeper`, is stopped so that it cannot rewrite the
            // step's record in the state directory before the second step looks for that record.
            kill(holder.keeper(), Signal::SIGSTOP).unwrap();
            site.shell(&change).run().succeeds();
            site.steprun("-I --gres=gpu:1 true").run().is_refused(&["held by step"]);
            kill(holder.keeper(), Signal::SIGCONT).unwrap();
            holder.finish();
            site.steprun("--gres=gpu:1 true").run().succeeds();
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_directory_or_link_that_another_user_made_in_our_name_is_not_used() {
    isolated(|| {
        let site = bare_site(1);
        fs::create_dir("/run/roots").unwrap();
        for plant in ["mkdir /dev/shm/steprun-0", "ln -s /run/roots /dev/shm/steprun-0"] {
            let script = format!("rm -rf /dev/shm/*; {plant}; chown -h {NOBODY} /dev/shm/*");
            site.shell(&script).run().succeeds();
            let written = "--gres=gpu:1 find /dev/shm/steprun-0 /run/roots -mindepth 1";
            site.steprun(written).run().prints(&[]);
            assert!(Path::new("/dev/shm/steprun-0.1").is_dir());
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_full_or_read_only_directory_stops_only_steps_that_would_hold() {
    isolated(|| {
        for (spoil, cause) in [
            ("cat /dev/zero > /run/steprun/ballast; true", "No space left"),
            ("mount -o remount,ro /run/steprun", "Read-only"),
        ] {
            let site = bare_site(1);
            let mount = "mkdir /run/steprun && mount -t tmpfs -o size=64k state /run/steprun";
            site.shell(&format!("{mount} && steprun true && {spoil}")).run().succeeds();
            site.steprun("--gres=gpu:1 echo").run().is_refused(&["/run/steprun", cause]);
            site.steprun("echo ran").run().prints(&["ran"]).says(&[cause, "not recorded"]);
            site.shell("ls /run/steprun | grep -E 'holds|runs|bell'").run().exits(1);
        }
    });
}
