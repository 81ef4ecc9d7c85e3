//! Tests of how steprun rewrites a command that starts a container, as `--dry-run` shows it.

use support::{Outcome, Run, Site, project};

fn dry_run(node: &str, flags: &str, command: &str) -> Outcome {
    let site = Site::new();
    site.write("node.json", node);
    site.steprun(&format!("--topology node.json --dry-run {flags} {command}")).run()
}

fn on_nvidia(flags: &str, command: &str) -> Outcome {
    let node = std::fs::read_to_string(project("examples/container-node.json")).unwrap();
    dry_run(&node, flags, command)
}

/// Returns the command that each task would run, from the output of `--dry-run`.
#[track_caller]
fn commands(outcome: Outcome) -> Vec<String> {
    let stdout = outcome.succeeds().stdout;
    stdout.lines().filter_map(|line| Some(line.split_once(" runs: ")?.1.to_owned())).collect()
}

/// Asserts that the first task's command has each of `wanted` and none of `unwanted`.
#[track_caller]
fn assert_has(outcome: Outcome, wanted: &[&str], unwanted: &[&str]) {
    let command = commands(outcome).remove(0);
    assert!(wanted.iter().all(|words| command.contains(words)), "{wanted:?} in {command}");
    assert!(!unwanted.iter().any(|words| command.contains(words)), "{unwanted:?} in {command}");
}

#[test]
fn every_way_to_ask_for_all_gpus_means_the_tasks() {
    let expected = "docker run --gpus device=GPU-c2 --env NVIDIA_VISIBLE_DEVICES=GPU-c2 \
        --env CUDA_VISIBLE_DEVICES=0 --env CUDA_DEVICE_ORDER=PCI_BUS_ID --cpuset-cpus 3 \
        --memory 1073741824 --memory-swap 1073741824 image";
    for asks in [
        "",
        "--gpus all",
        "--gpus=1",
        "--gpus count=-1",
        "--gpus device=2",
        "--gpus \"device=GPU-c2\"",
        "-e NVIDIA_VISIBLE_DEVICES=all",
        "-eCUDA_VISIBLE_DEVICES",
        "--env=CUDA_VISIBLE_DEVICES=2",
    ] {
        let flags = "--gpu-list=2 --cpu-bind=map_cpu:3 --mem=1G";
        let found = commands(on_nvidia(flags, &format!("docker run {asks} image")));
        assert_eq!(found, [expected], "{asks}");
    }
}

#[test]
fn podman_and_a_command_with_cdi_names_get_cdi_names() {
    for command in ["podman run --gpus all x", "docker run --device nvidia.com/gpu=all x"] {
        let devices = "--device nvidia.com/gpu=GPU-b1 --device nvidia.com/gpu=GPU-d3";
        let wanted = [devices, "NVIDIA_VISIBLE_DEVICES=void", "CUDA_VISIBLE_DEVICES=0,1"];
        assert_has(on_nvidia("--gpu-list=1,3", command), &wanted, &["--gpus", "=all"]);
    }
}

#[test]
fn a_command_may_narrow_the_task() {
    let command = "docker run --gpus device=3,capabilities=utility -m1.5g --cpuset-cpus=1 x";
    let wanted = ["--gpus device=GPU-d3,capabilities=utility", "-m 1.5g --cpuset-cpus 1 --gpus"];
    assert_has(on_nvidia("--gpu-list=1,3 --mem=2G", command), &wanted, &["GPU-b1", "--memory"]);
    let both = ["--gpus '\"device=GPU-b1,GPU-d3\"'"];
    assert_has(on_nvidia("--gpu-list=1,3", "docker run x"), &both, &[]);
}

#[test]
fn each_task_has_its_own_gpu_and_part_of_the_memory() {
    let found = commands(on_nvidia("-n2 --gpus-per-task=1 --mem=2G", "docker run x"));
    assert!(
        found[0].contains("device=GPU-a0 ") && found[1].contains("device=GPU-b1 "),
        "{found:?}"
    );
    assert!(found.iter().all(|command| command.contains("--memory 1073741824 ")), "{found:?}");
}

#[test]
fn a_container_that_can_open_every_device_gets_uuids() {
    for option in ["--privileged", "-v /dev/:/dev", "--mount type=bind,src=/dev,dst=/dev"] {
        let outcome = on_nvidia("--gpu-list=2", &format!("docker run {option} x"));
        assert_has(outcome, &["CUDA_VISIBLE_DEVICES=GPU-c2"], &[]);
    }
    let none = ["NVIDIA_VISIBLE_DEVICES=void", "CUDA_VISIBLE_DEVICES= "];
    assert_has(
        on_nvidia("--gres=none", "docker run --privileged --gpus all x"),
        &none,
        &["--gpus"],
    );
}

#[test]
fn the_images_own_arguments_and_other_commands_are_left_alone() {
    let command = "/opt/docker -H unix:///s container run -ite A=1 --rm=false x tool --gpus 7 -d";
    let wanted = [
        "/opt/docker -H unix:///s container run -i -t -e A=1 --rm=false --",
        " x tool --gpus 7 -d",
    ];
    assert_has(on_nvidia("-G1", command), &wanted, &[]);
    for command in ["docker ps", "docker -c run ps", "docker run --help x", "docker run -e"] {
        assert_eq!(commands(on_nvidia("-G1", command)), [""; 0]);
    }
}

#[test]
fn what_would_take_more_than_the_task_has_or_outlive_it_is_refused() {
    for (option, cause) in [
        ("--gpus device=0", "not the task's, which has GPU 2"),
        ("--gpus device=2,3", "not the task's"),
        ("--gpus 2", "more than the task's 1 GPU"),
        ("--device nvidia.com/gpu=GPU-a0", "not the task's"),
        ("-e NVIDIA_VISIBLE_DEVICES=1", "not the task's"),
        ("-e CUDA_VISIBLE_DEVICES=1", "counts the container's GPUs from 0"),
        ("--privileged -e CUDA_VISIBLE_DEVICES=0", "takes only UUIDs"),
        ("--cpuset-cpus 0-7", "not among the task's CPUs"),
        ("-m 2g", "not within the task's memory"),
        ("--memory=0", "not within the task's memory"),
        ("-itd", "steprun --async"),
        ("--restart always", "after the step has ended"),
        ("--sig-proxy=false", "keeps the step's signals"),
    ] {
        on_nvidia("--gpu-list=2 -c1 --mem=1G", &format!("docker run {option} x"))
            .is_refused(&[cause]);
    }
}

/// Returns the JSON that describes an AMD GPU with this render node.
fn amd_gpu(minor: u32) -> String {
    let device =
        format!(r#"{{"file": "/dev/dri/renderD{minor}", "major": 226, "minor": {minor}}}"#);
    format!(r#"{{"vendor": "amd", "devices": [{device}]}}"#)
}

#[test]
fn amds_gpus_are_given_as_files() {
    let node = format!(r#"{{"cores": ["0"], "gpus": [{}, {}]}}"#, amd_gpu(128), amd_gpu(129));
    let expected = "podman run --device /dev/dri/renderD129 --device /dev/kfd \
        --env NVIDIA_VISIBLE_DEVICES=void --env ROCR_VISIBLE_DEVICES=0 \
        --env HIP_VISIBLE_DEVICES=0 --cpuset-cpus 0 x";
    for all in [
        "--device /dev/dri",
        "-v /dev/dri:/dev/dri",
        "--mount type=bind,source=/dev/dri/,target=/dev/dri",
        "-e AMD_VISIBLE_DEVICES=all",
        "-e AMD_VISIBLE_DEVICES=1",
    ] {
        let found = commands(dry_run(&node, "--gpu-list=1", &format!("podman run {all} x")));
        assert_eq!(found, [expected], "{all}");
    }
    for other in ["--device /dev/dri/renderD128:/dev/x", "-e AMD_VISIBLE_DEVICES=0"] {
        dry_run(&node, "--gpu-list=1", &format!("docker run {other} x"))
            .is_refused(&["not the task's"]);
    }
}

#[test]
fn a_line_of_multi_prog_must_start_its_container_through_steprun() {
    let site = Site::new();
    site.write("table", "0 docker run x\n");
    site.steprun("--multi-prog table").run().is_refused(&["write `steprun` before"]);
}

#[test]
fn a_runtime_behind_a_known_wrapper_is_rewritten() {
    for start in [
        "env A=1 docker",
        "timeout -k 5 --foreground 60 docker",
        "nice -n 5 /usr/bin/env A=1 nohup stdbuf -oL time -o log docker",
        "nvidia-docker",
    ] {
        let outcome = on_nvidia("--gpu-list=2", &format!("{start} run --gpus all x"));
        assert_has(outcome, &[&format!("{start} run --gpus device=GPU-c2 ")], &["all"]);
    }
    on_nvidia(
        "--gpu-list=2",
        "env NVIDIA_VISIBLE_DEVICES=0 docker run -e NVIDIA_VISIBLE_DEVICES x",
    )
    .is_refused(&["not the task's"]);
}

#[test]
fn a_runtime_behind_any_other_program_is_warned_of() {
    for wrapper in ["sudo", "sudo -u bob", "env -i", "nice taskset 1"] {
        let outcome = on_nvidia("-G1", &format!("{wrapper} docker run --gpus all x"));
        let outcome = outcome.says(&["may use every GPU", "directly before docker"]);
        assert_eq!(commands(outcome), [""; 0]);
    }
    for command in ["sudo steprun docker run x", "sudo docker ps"] {
        assert!(!on_nvidia("-G1", command).succeeds().stderr.contains("every GPU"));
    }
    Site::new().steprun("echo docker run x").run().succeeds().says(&["not rewritten behind echo"]);
}

#[test]
fn a_daemon_on_another_host_is_refused() {
    for command in [
        "docker -H ssh://me@other.invalid run x",
        "docker --host=other.invalid:2375 run x",
        "env DOCKER_HOST=tcp://other.invalid:2376 docker run x",
        "--export=ALL,DOCKER_HOST=ssh://other.invalid docker run x",
        "podman run --url ssh://other.invalid:22/run/podman.sock x",
        "env CONTAINER_HOST=ssh://other.invalid podman run x",
    ] {
        on_nvidia("-G1", command).is_refused(&["on another host, other.invalid"]);
    }
    for command in [
        "docker -H tcp://localhost:2375 run x",
        "docker -H tcp://[::1]:2375 run x",
        "env DOCKER_HOST=ssh://other.invalid docker -H unix:///s run x",
        "env DOCKER_HOST=ssh://other.invalid podman run x",
    ] {
        assert_has(on_nvidia("-G1", command), &["GPU-a0"], &[]);
    }
}

#[test]
fn our_variables_come_after_a_pattern_that_would_pass_the_hosts() {
    let command = commands(on_nvidia("--gpu-list=2", "podman run -e CUDA* x")).remove(0);
    let (_, after_pattern) = command.split_once("CUDA*").unwrap();
    assert!(after_pattern.contains("CUDA_VISIBLE_DEVICES=0 "), "{command}");
}
