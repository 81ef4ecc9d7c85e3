//! Tests of what `stepctl check` says about the config, the ledger of held resources and
//! confinement.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use support::cgroups::{Job, as_nobody, confined_site};
use support::{Run, Site};

#[test]
fn check_names_the_config_its_locks_and_what_is_turned_off() {
    let site = Site::new().set("locked", "['gres.inherit']");
    let file = site.path("config.toml");
    let found = site.stepctl("check --json").run().json();
    assert_eq!(found["config"]["files"].as_array().unwrap().last().unwrap(), &json!(file));
    assert_eq!(found["config"]["locked"]["gres.inherit"], json!(file));
    assert_eq!(found["confinement"]["devices"], json!({"state": "off"}));

    let text = site.stepctl("check").run().succeeds().stdout;
    assert!(
        text.starts_with("config   valid") && text.contains("gres.inherit is locked"),
        "{text}"
    );
    assert!(!site.path("state").exists());
}

#[test]
fn a_config_that_steprun_would_refuse_is_refused() {
    let misspelt = Site::new().set("gres.inherits", "'all'");
    misspelt.stepctl("check").run().is_refused(&["config.toml", "inherits"]);
    let no_device = Site::new().with_gpu("file = '/etc/passwd'");
    no_device.stepctl("check").run().is_refused(&["/etc/passwd", "not a character device"]);
}

#[test]
fn a_ledger_that_only_we_can_write_is_single_user() {
    let site = Site::new();
    fs::create_dir(site.path("state")).unwrap();
    let ledger = site.stepctl("check --json").run().json()["ledger"].clone();
    assert_eq!(ledger, json!({"directory": site.path("state"), "shared": false}));
    let text = site.stepctl("check").run().stdout;
    assert!(text.contains("single-user") && text.contains("1777"), "{text}");
}

#[test]
#[ignore = "needs root"]
fn root_is_told_where_steps_are_confined_and_nothing_is_made() {
    let job = Job::new();
    let site = confined_site(2);
    fs::create_dir(site.path("state")).unwrap();
    fs::set_permissions(site.path("state"), Permissions::from_mode(0o1777)).unwrap();
    let found = job.batch(&site, "stepctl check --json").run().json();
    for (part, controller) in [("cpus", "cpuset"), ("devices", "devices")] {
        let (version, parent) = job.find(controller).map_or_else(|| (2, job.v2()), |v1| (1, v1));
        let expected = json!({"state": "enforced", "by": "steprun", "cgroup_version": version, "parent": parent});
        assert_eq!(found["confinement"][part], expected);
    }
    assert_eq!(found["ledger"]["shared"], true);
    job.assert_as_found();
}

#[test]
fn the_check_says_how_many_gpus_it_found() {
    let text = Site::new().with_gpus(2).stepctl("check").run().stdout;
    assert!(text.contains("gpus     2 found"), "{text}");
    let text = Site::new().stepctl("check").run().stdout;
    assert!(text.contains("gpus     none") && text.contains("[[gpu]]"), "{text}");
}

#[test]
#[ignore = "needs root"]
fn a_user_is_told_what_is_advisory_and_how_to_get_it() {
    let job = Job::new();
    let site = confined_site(2);
    site.install_programs();
    let check = format!("{} bin/stepctl check", as_nobody());
    let text = job.batch(&site, &check).run().exits(1).stdout;
    assert!(text.contains("sets confine.devices, which cannot be enforced"), "{text}");
    assert!(text.contains("devices  advisory     only root may filter devices"), "{text}");
    assert!(text.contains("to enforce it, start steprun-helper"), "{text}");

    let lines = site.read("config.toml");
    let by_default = Vec::from_iter(lines.lines().filter(|line| !line.starts_with("confine.")));
    site.write("config.toml", format!("confine.helper = false\n{}", by_default.join("\n")));
    assert!(job.batch(&site, &check).run().succeeds().stdout.contains("devices  advisory"));

    let site = site.set("confine.required", "true");
    assert!(job.batch(&site, &check).run().exits(1).stdout.contains("REFUSED"));
}
