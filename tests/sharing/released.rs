//! What earlier releases wrote in the state directory, which outlasts an upgrade. Never edit these.

use std::fs;

use nix::unistd::geteuid;
use serde_json::Value;

use crate::state_directory::locked;
use crate::support::{Run, Site};

const RECORD_1: &str = r#"{"version":1,"file":"node,0,13889545126904,1.holds","name":"train","uid":0,"since":1798220799,"tasks":1,"claim":{"cpus":"","gpus":["char-1:5"],"memory":"0"},"uses":{"cpus":"0-1","gpus":["char-1:5"],"memory":"0"}}"#;
const USAGE_1: &str = r#"{"version":1,"step":"0","name":"train","uid":0,"started":1798220799,"waited_seconds":0.0,"seconds":0.006,"status":0,"tasks":1,"cpus":2,"held_cpus":false,"cpu_seconds":0.002,"memory_limit_bytes":null,"held_memory":false,"peak_memory_bytes":2043904,"oom_kills":null,"gpus":[{"index":0,"busy":null,"peak_memory_bytes":null}]}"#;

#[test]
fn a_step_of_the_first_release_keeps_its_gpu() {
    let site = Site::new().with_gpus(2);
    site.steprun("true").run().succeeds();
    let _running = locked(&site, "node,0,13889545126904,1.holds", RECORD_1);
    site.steprun("--gres=gpu:1 printenv STEPRUN_GPUS").run().prints(&["1"]);
}

#[test]
fn a_usage_log_of_the_first_release_is_read_whole() {
    let site = Site::new();
    site.steprun("true").run().succeeds();
    fs::write(site.path(&format!("state/user-{}/node,usage", geteuid())), USAGE_1).unwrap();
    let read = &site.stepctl("usage --json").run().json()["steps"][0];
    let written: Value = serde_json::from_str(USAGE_1).unwrap();
    for (key, value) in written.as_object().unwrap().iter().filter(|(key, _)| *key != "uid") {
        assert_eq!(&read[key], value, "{key}");
    }
}
