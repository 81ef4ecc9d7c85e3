//! Checks the tests themselves: that `docs/testing.md` lists every test program, and that a failed
//! test cleans up after itself.

use std::collections::BTreeSet;
use std::{fs, thread};

use support::cgroups::confined_site;
use support::running::Running;
use support::{Site, eventually, isolated, other_processes, processes, project};

#[test]
fn the_manuals_map_has_exactly_the_test_programs() {
    let manual = fs::read_to_string(project("docs/testing.md")).unwrap();
    let (_, map) = manual.split_once("\n## Find the tests of a subject\n").unwrap();
    let (map, _) = map.split_once("\n## ").unwrap();
    let mut mapped = BTreeSet::new();
    for row in map.lines() {
        if let Some(row) = row.strip_prefix("| `") {
            mapped.insert(row.split_once('`').unwrap().0.to_owned());
        }
    }

    let mut programs = BTreeSet::new();
    for entry in fs::read_dir(project("tests")).unwrap() {
        let path = entry.unwrap().path();
        if path.join("main.rs").exists() || path.extension().is_some_and(|end| end == "rs") {
            programs.insert(path.file_stem().unwrap().to_str().unwrap().to_owned());
        }
    }
    assert_eq!(mapped, programs);
}

/// Panics as a failing test would, while a step runs and both of steprun's own processes for it are
/// stopped. One of the step's processes has called `setsid` and cleared its environment.
fn fail_beside_a_stopped_step(site: &Site) {
    let task = "setsid env -i sleep 1000 & cat /proc/self/cgroup >cgroups
        read _ _ _ launcher _ </proc/$PPID/stat; kill -STOP $PPID $launcher; echo; wait";
    let _step = Running::start(&mut site.script("-c1", task));
    eventually("the launcher and the keeper are stopped", || {
        processes().iter().filter(|process| process.state == 'T').count() == 2
    });
    std::panic::panic_any(site.read("cgroups"));
}

/// Runs the deliberately failing test `fail_beside_a_stopped_step` on its own thread, as Rust's
/// test harness would. Returns the lines of `/proc/PID/cgroup` that its step's task had.
fn run_failing_test(new_site: fn() -> Site) -> String {
    let failure = thread::spawn(move || fail_beside_a_stopped_step(&new_site())).join();
    *failure.unwrap_err().downcast().unwrap()
}

#[test]
fn a_test_that_panics_beside_a_stopped_step_ends_that_step_and_no_other() {
    isolated(|| {
        let other_site = Site::new();
        let other_step = Running::start(&mut other_site.script("", "echo; cat; echo unharmed"));

        run_failing_test(Site::new);

        assert_eq!(other_step.finish(), "unharmed");
        assert_eq!(other_processes(), Vec::<String>::new());
    });
}

#[test]
#[ignore = "needs root"]
fn a_test_that_panics_beside_a_stopped_step_leaves_no_cgroup() {
    isolated(|| {
        let memberships = run_failing_test(|| confined_site(1));
        let mut names = memberships.split(['/', '\n']);
        let name = names.rfind(|name| name.starts_with("steprun-")).expect(&memberships);
        let left = Site::new().command("find").args(["/sys/fs/cgroup", "-name", name]).output();
        assert_eq!(String::from_utf8_lossy(&left.unwrap().stdout), "");
    });
}
