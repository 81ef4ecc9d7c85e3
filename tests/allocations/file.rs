//! Tests of the files that `--allocation` reads, and of what steprun may use when it runs in no
//! resource manager's job.

use std::fs::File;

use serde_json::json;
use support::{Outcome, Run, Site, project};

use crate::{WithVariables, first_cpu, four_gpus, job, our_cpus, visible};

const NODE: &str = r#"{"version": 1, "memory": "64G", "cores": ["0,4", "1,5", "2,6", "3,7"],
    "gpus": [{"pci": "0000:04:00.0", "uuid": "GPU-aaaa1111-0000"},
             {"pci": "0000:05:00.0", "uuid": "GPU-aaaa2222-0000"},
             {"pci": "0000:86:00.0", "uuid": "GPU-bbbb3333-0000"}]}"#;

fn described(allocation: impl AsRef<[u8]>) -> Outcome {
    let site = Site::new();
    site.write("node.json", NODE);
    site.write("job.json", allocation);
    site.stepctl("job --json --topology node.json --allocation job.json").run()
}

#[test]
fn the_example_gives_resources_and_defaults() {
    let job = described(std::fs::read(project("examples/allocation.json")).unwrap()).json();
    assert_eq!(
        [&job["job"], &job["cpus"], &job["gpus"], &job["memory"]],
        [&json!("4711"), &json!("0-3"), &json!([0, 1]), &json!("16G")]
    );
    assert_eq!(job["defaults"]["ntasks"], json!({"value": "2", "source": "\"tasks\" in job.json"}));
    assert_eq!(job["sources"]["gpus"], "\"gpus\" in job.json");
}

#[test]
fn an_absent_key_is_everything_and_an_empty_list_is_nothing() {
    let all = described("{}").json();
    assert_eq!([&all["cpus"], &all["gpus"]], [&json!("0-7"), &json!([0, 1, 2])]);
    assert_eq!(described(r#"{"gpus": []}"#).json()["gpus"], json!([]));
}

#[test]
fn a_gpu_is_an_index_a_uuid_or_a_pci_address() {
    let job = described(r#"{"gpus": ["00000000:86:00.0", "GPU-aaaa2", 0]}"#).json();
    assert_eq!(job["gpus"], json!([0, 1, 2]));
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let job = described("\u{feff}{\r\n  \"job\": 12,\r\n  \"cpus\": \"1, 5\"\r\n}\r\n").json();
    assert_eq!([&job["job"], &job["cpus"]], ["12", "1,5"]);
}

#[test]
fn a_malformed_file_is_refused_with_the_place_and_the_cause() {
    for (text, cause) in [
        ("", "it is empty"),
        ("[]", "not a JSON object"),
        ("{\n\"gpu\": [0]}", "unknown field `gpu`"),
        ("{\n\"gpu\": [0]}", "line 2"),
        (r#"{"cpus": "0-3""#, "line 1"),
        (r#"{"cpus": "0"} {}"#, "trailing"),
        (r#"{"cpus": "0", "cpus": "1"}"#, "duplicate field `cpus`"),
        (r#"{"version": 2}"#, "reads version 1, not 2"),
        (r#"{"cpus": "3-1"}"#, "runs backwards"),
        (r#"{"cpus": 4}"#, "a set of CPUs in quotes"),
        (r#"{"cpus": ""}"#, "no CPU"),
        (r#"{"cpus": "6-9"}"#, "gives CPUs 6-9, but this node has CPUs 0-7"),
        (r#"{"cpus": null}"#, "null"),
        (r#"{"gpus": null}"#, "null"),
        (r#"{"user": null}"#, "null"),
        (r#"{"gpus": 2}"#, "such as [0, 1]"),
        (r#"{"gpus": [3]}"#, "there is no GPU 3: this node has GPUs 0-2"),
        (r#"{"gpus": [-1]}"#, "a whole number"),
        (r#"{"gpus": ["1"]}"#, "without quotes"),
        (r#"{"gpus": [0, "0000:04:00.0"]}"#, "GPU 0 is listed twice"),
        (r#"{"gpus": ["GPU-aaaa"]}"#, "could be any of GPUs 0-1"),
        (r#"{"memory": 16}"#, "16"),
        (r#"{"memory": "0"}"#, "\"memory\" is 0"),
        (r#"{"tasks": 0}"#, "from 1 to 65536"),
        (r#"{"tasks": 4000000000}"#, "from 1 to 65536"),
        (r#"{"job": "../x"}"#, "cannot be a job's id"),
        (r#"{"job": "a\u001b[2J"}"#, "\\u{1b}"),
    ] {
        described(text).is_refused(&["job.json", cause]);
    }
}

#[test]
fn an_endless_or_bottomless_file_is_refused() {
    let zeros = vec!["0"; 100_000].join(",");
    described(format!("{{\"gpus\": [{zeros}]}}")).is_refused(&["past the limit of 1024 entries"]);
    described(format!("{{\"job\": {}", "[".repeat(100_000))).is_refused(&["job.json"]);
    Site::new()
        .stepctl("job --allocation /dev/zero")
        .run()
        .is_refused(&["8 MiB for an allocation"]);
}

/// Like `described_user`, with a valid uid and gid before `keys`.
fn with_valid_ids(keys: &str) -> Outcome {
    described_user(&format!("\"uid\": 1000, \"gid\": 100, {keys}"))
}

/// Checks an allocation file whose `user` object holds the JSON members in `keys`.
fn described_user(keys: &str) -> Outcome {
    described(format!("{{\"user\": {{{keys}}}}}"))
}

#[test]
fn a_user_is_unprivileged_and_well_formed() {
    let whole = r#""groups": [27], "args": ["-n2"], "env": {"A": "b"}, "cwd": "/tmp",
        "umask": "027", "limits": {"core": 0, "nofile": [1024, "unlimited"]}"#;
    assert_eq!(with_valid_ids(whole).json()["user"], json!({"uid": 1000, "gid": 100}));
    for (ids, cause) in [
        (r#""uid": 0, "gid": 100"#, "user.uid: 0 is root"),
        (r#""uid": -1, "gid": 100"#, "user.uid: -1 is not an id"),
        (r#""uid": 4294967295, "gid": 100"#, "is not an id"),
        (r#""uid": 4294967296, "gid": 100"#, "is not an id"),
        (r#""uid": 1000, "gid": 0"#, "user.gid: 0 is root"),
        (r#""uid": 1000"#, "missing field `gid`"),
    ] {
        described_user(ids).is_refused(&[cause]);
    }
    for (keys, cause) in [
        (r#""groups": [0]"#, "user.groups: 0 is root"),
        (r#""env": {"A=B": "c"}"#, "cannot be a variable's name"),
        (r#""args": ["a\u0000"]"#, "NUL"),
        (r#""cwd": "work""#, "not an absolute path"),
        (r#""umask": 22"#, "octal"),
        (r#""limits": {"files": 1}"#, "nofile"),
        (r#""limits": {"nofile": [2, 1]}"#, "above the hard one"),
        (r#""home": "/""#, "unknown field `home`"),
    ] {
        with_valid_ids(keys).is_refused(&[cause]);
    }
}

#[test]
fn the_users_environment_does_not_bear_on_the_allocation() {
    let site = four_gpus();
    let env = json!({"CUDA_VISIBLE_DEVICES": "3", "SLURM_JOB_ID": "9", "STEPRUN_STEP_ID": "1"});
    let file = json!({"job": "1", "gpus": [0], "user": {"uid": 1000, "gid": 1000, "env": env}});
    site.write("job.json", file.to_string());
    let job = site.stepctl("job --json --allocation job.json").run().json();
    assert_eq!(
        [&job["job"], &job["gpus"], &job["parent_step"]],
        [&json!("1"), &json!([0]), &json!(null)]
    );
}

#[test]
fn a_described_node_consults_nothing_of_this_machine() {
    let site = Site::new();
    site.write("node.json", NODE);
    let variables =
        "SLURM_JOB_ID=1;CUDA_VISIBLE_DEVICES=1;STEPRUN_STEP_ID=0;KUBERNETES_SERVICE_HOST=x";
    let job = site.stepctl("job --json --topology node.json").with(variables).run().json();
    assert_eq!(
        [&job["manager"], &job["cpus"], &job["gpus"]],
        [&json!(null), &json!("0-7"), &json!([0, 1, 2])]
    );
}

#[test]
fn a_file_on_standard_input_outranks_the_manager_and_reaches_the_tasks() {
    let site = four_gpus();
    let file = json!({"job": "j", "cpus": first_cpu().to_string(), "gpus": [1, 3], "tasks": 2, "gpus_per_task": 1});
    let stdin = File::open(site.write("job.json", file.to_string())).unwrap();
    let script = "echo $STEPRUN_JOB_ID $STEPRUN_RANK/$STEPRUN_NTASKS $STEPRUN_CPUS $STEPRUN_GPUS";
    let outcome = site.script("-O --allocation -", script).with("LSB_JOBID=5").stdin(stdin).run();
    outcome.prints(&[&format!("j 0/2 {} 1", first_cpu()), &format!("j 1/2 {} 3", first_cpu())]);
}

#[test]
fn with_no_manager_the_job_is_what_the_process_may_use() {
    let site = four_gpus();
    let all = job(&site, "");
    assert_eq!(
        [&all["job"], &all["cpus"], &all["gpus"]],
        [&json!(null), &json!(our_cpus()), &json!([0, 1, 2, 3])]
    );
    let pinned = site.shell(&format!("taskset -c {} stepctl job --json", first_cpu())).run().json();
    assert_eq!(pinned["cpus"], first_cpu().to_string());
    site.script("", "env | grep -c ^SLURM_ || :").run().prints(&["0"]);
}

fn step_with_visible_devices(site: &Site, list: &str) -> Outcome {
    let mut command = site.steprun("--allocation job.json printenv STEPRUN_GPUS");
    command.env("CUDA_VISIBLE_DEVICES", list).run()
}

#[test]
fn an_inherited_visibility_variable_narrows_and_never_widens() {
    let site = four_gpus();
    assert_eq!(visible(&site, "", "CUDA_VISIBLE_DEVICES=3,1"), ["[3,1]"]);
    assert_eq!(visible(&site, "", "CUDA_VISIBLE_DEVICES=2,-1,0"), ["[2]"]);
    assert_eq!(visible(&site, "", "CUDA_VISIBLE_DEVICES="), ["[]"]);
    site.write("job.json", r#"{"gpus": [0, 1]}"#);
    step_with_visible_devices(&site, "1,2")
        .prints(&["1"])
        .says(&["CUDA_VISIBLE_DEVICES names GPUs 1-2", "gives GPUs 0-1"]);
    step_with_visible_devices(&site, "2")
        .is_refused(&["CUDA_VISIBLE_DEVICES names GPU 2", "gives GPUs 0-1"]);
}

#[test]
fn more_memory_than_the_node_has_is_narrowed_with_a_warning() {
    let outcome =
        described(r#"{"memory": "1T"}"#).says(&["gives 1T of memory, but this node has 64G"]);
    assert_eq!(outcome.json()["memory"], "64G");
}
