//! Tests of `stepctl node --gres-conf`, which turns Slurm's gres.conf into `[[gpu]]` entries.

use serde_json::{Value, json};
use support::{Outcome, Run, Site};

use crate::column;
use crate::machine::Machine;

const EXAMPLE: &str = include_str!("../../examples/gres.conf");
/// A node whose CPU numbers alternate between its two sockets, so that the kernel's numbers differ
/// from Slurm's core numbers.
const NODE: &str = r#"{"name": "lab.example.org", "cores": ["0,4", "1,5", "2,6", "3,7"],
    "sockets": ["0,2,4,6", "1,3,5,7"]}"#;

fn convert(conf: &str, flags: &str) -> Outcome {
    let site = Site::new();
    site.write("gres.conf", conf);
    site.write("node.json", NODE);
    site.stepctl(&format!("node --topology node.json --gres-conf gres.conf {flags}")).run()
}

fn entries(conf: &str) -> Value {
    json!({"gpus": convert(conf, "--json").json()["gpu"]})
}

#[test]
fn ranges_are_expanded_and_logical_cores_become_the_kernels_cpus() {
    let found = entries(EXAMPLE);
    assert_eq!(
        column(&found, "file"),
        json!(["/dev/nvidia0", "/dev/nvidia1", "/dev/nvidia2", "/dev/nvidia3"])
    );
    assert_eq!(column(&found, "cpus"), json!(["0,2,4,6", "0,2,4,6", "1,3,5,7", "1,3,5,7"]));
    assert_eq!(found["gpus"][0]["type"], "v100");
}

#[test]
fn the_output_is_a_config_that_steprun_reads() {
    let site = Site::new();
    let toml =
        convert("Name=gpu Type=a File=/dev/zero,/dev/full Flags=amd_gpu_env", "").succeeds().stdout;
    site.write("config.toml", toml);
    let node = site.stepctl("node --json").run().json();
    assert_eq!(column(&node, "vendor"), json!(["amd", "amd"]));
    assert_eq!(node["gpus"][1]["devices"][0]["file"], "/dev/full");
}

#[test]
fn it_is_read_as_sites_write_it() {
    let conf = "# GPUs\r\n\r\nNAME = GPU\ttype=\"a100\" \\\r\n  file=/dev/nvidia0 Count=1 CPUs=1 # first\r\n\
        Name=gpu Type=1g.5gb MultipleFiles=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap[12-13]\n\
        Name=gpu MultipleFiles=/dev/dri/renderD128,/dev/dri/card0\n\
        Name=shard File=/dev/nvidia0 Count=8\n";
    let found = entries(conf);
    assert_eq!(
        column(&found, "file"),
        json!(["/dev/nvidia0", "/dev/nvidia-caps/nvidia-cap13", "/dev/dri/renderD128"])
    );
    assert_eq!(column(&found, "type"), json!(["a100", "1g.5gb", null]));
    assert_eq!(found["gpus"][0]["cpus"], "2,6");
}

#[test]
fn a_node_that_autodetects_needs_no_entries_and_an_unknown_one_is_refused() {
    assert!(convert(EXAMPLE, "--node-name big07").succeeds().stdout.starts_with("# No entries"));
    convert(EXAMPLE, "--node-name big7").is_refused(&["no line gives big7", "--node-name"]);
}

fn device_files(minors: [u32; 4]) -> Value {
    json!(minors.map(|minor| format!("/dev/nvidia{minor}")))
}

#[test]
fn with_autodetect_the_entries_are_in_slurms_order_and_not_the_files() {
    let lines = "Name=gpu File=/dev/nvidia[0,10,2]\nName=gpu File=/dev/nvidia1\n";
    for (detection, minors) in [
        ("AutoDetect=nvml", [0, 1, 2, 10]),
        ("NodeName=lab AutoDetect=nvml\nAutoDetect=off", [0, 1, 2, 10]),
        ("NodeName=lab AutoDetect=off\nAutoDetect=nvml", [0, 10, 2, 1]),
        ("NodeName=other AutoDetect=nvml", [0, 10, 2, 1]),
    ] {
        let found = entries(&format!("{detection}\n{lines}"));
        assert_eq!(column(&found, "file"), device_files(minors), "{detection}");
    }

    let machine = Machine::new(1, 2, 1);
    for (bus, minor) in [(1, 2), (2, 10), (3, 0), (4, 1)] {
        machine.nvidia(bus, minor, &format!("GPU-{bus}"), "0-1");
    }
    for (detection, minors) in [("nvml", [2, 10, 0, 1]), ("nvidia", [0, 1, 2, 10])] {
        machine.site.write("gres.conf", format!("AutoDetect={detection}\n{lines}"));
        let found = machine.live("stepctl node --json --gres-conf gres.conf").run().json();
        assert_eq!(
            column(&json!({"gpus": found["gpu"]}), "file"),
            device_files(minors),
            "{detection}"
        );
    }
}

#[test]
fn thread_numbers_are_refused_with_the_cores_to_write() {
    convert("Name=gpu File=/dev/nvidia0 CPUs=1,3,5,7", "").is_refused(&[
        "CPUs: there is no core 5",
        "not threads",
        "write Cores=2-3",
    ]);
    convert("Name=gpu File=/dev/nvidia0 CPUs=0-15", "").is_refused(&["give its --topology"]);
}

#[test]
fn a_line_that_cannot_be_obeyed_is_refused_by_number() {
    for (line, cause) in [
        ("Name=gpu Fiel=/dev/nvidia0", "\"Fiel\" is not a key"),
        ("Name=gpu /dev/nvidia0", "not KEY=VALUE"),
        ("Name=gpu Type= File=/dev/nvidia0", "Type has no value"),
        ("Name=gpu File=/dev/nvidia[0-3] Count=2", "Count is 2, but File names 4"),
        ("Name=gpu File=/dev/nvidia[0-4000000000]", "more than 1024"),
        ("Name=gpu File=/dev/nvidia[0-3", "has no ]"),
        ("Name=gpu File=/dev/nvidia[0,0]", "listed twice"),
        ("Name=gpu File=/dev/nvidia0 Cores=0-7", "no core 4"),
        ("Name=gpu File=/dev/dri/card1", "renderD"),
        ("Include /etc/slurm/more.conf", "not followed"),
    ] {
        convert(&format!("# GPUs\n{line}\n"), "").is_refused(&["gres.conf: line 2", cause]);
    }
}
