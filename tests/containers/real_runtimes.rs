//! Tests with the real Docker, rootless podman and Apptainer, in a virtual machine with stand-in
//! GPUs. Each container runs `tests/containers/guest/probe`.

use steprun::containers::runtimes::ContainerRuntime;
use support::{Outcome, Run, Site, project};

/// Shell functions for the tests' scripts, which run as root. `become USER COMMAND &` runs a
/// command as another user, and leaves that command's own PID in `$!`.
const FUNCTIONS: &str = r#"
    become() {
        user=$1; shift
        exec env HOME=/home/$user XDG_RUNTIME_DIR=/run/user/$user \
            setpriv --reuid $user --regid $user --init-groups "$@"
    }
    alice() { (become alice "$@"); }
    until_true() {
        for _ in $(seq 600); do ! eval "$1" || return 0; sleep 0.2; done
        echo "never true: $1" >&2; exit 1
    }
    sleeps() { pgrep -fx 'sleep 777' >/dev/null; }
    next_step() { alice steprun --gpu-list=2 sh -c 'pgrep -fx "sleep 777" || echo ended'; }
    STEP='steprun --gpu-list=2 --cpu-bind=map_cpu:3'
    install -d -m 1777 state
"#;

const ONLY_GPU_2: &str = "opens [2], uses [2], CPUs 3";

fn site() -> Site {
    let site = Site::new().discovering_gpus().set("containers.timeout", "120");
    site.command(project("tests/containers/guest/start")).run().succeeds();
    // The `steprun-helper` that tests start may deny access only to the device files `gpu0` to
    // `gpu3` in the test's directory, so link those to the virtual machine's GPUs.
    for gpu in 0..4 {
        let device = format!("/dev/nvidia{gpu}");
        let link = site.path(&format!("gpu{gpu}"));
        std::os::unix::fs::symlink(device, link).unwrap();
    }
    site
}

fn run(script: &str) -> Outcome {
    site().shell(&format!("{FUNCTIONS}\n{script}")).run()
}

fn run_with_helper(script: &str) -> Outcome {
    let site = site().with_helper_socket();
    let site = site.set("confine.devices", "'step'").set("confine.cpus", "true");
    let _helper = site.start_helper();
    site.shell(&format!("{FUNCTIONS}\n{script}")).run()
}

#[track_caller]
fn assert_lines(outcome: Outcome, expected: &[&str]) {
    assert_eq!(outcome.stdout.lines().collect::<Vec<_>>(), expected, "{outcome:#?}");
}

#[test]
#[ignore = "needs a guest with containers"]
fn docker_gives_the_tasks_gpu_cpus_and_memory_and_the_containers_status() {
    let script = "alice $STEP --mem=64M docker run --rm --gpus all probe \
        sh -c 'probe; cat /sys/fs/cgroup/memory.max; exit 7'; echo $?";
    assert_lines(run(script), &[ONLY_GPU_2, "67108864", "7"]);
}

#[test]
#[ignore = "needs a guest with containers"]
fn a_script_behind_a_filter_names_its_own_gpu_to_docker() {
    let script = "alice $STEP sh -c 'docker run --rm --gpus device=$CUDA_VISIBLE_DEVICES probe
        steprun docker run --rm --gpus all probe'";
    assert_lines(run_with_helper(script), &["opens [2], uses [2], CPUs 0-15", ONLY_GPU_2]);
}

#[test]
#[ignore = "needs a guest with containers"]
fn four_items_of_a_sweep_get_four_gpus() {
    let script = "mkdir -m 777 met
        alice steprun --array=1-4 -G1 docker run --rm -v $PWD/met:/met --gpus all probe sh -c \
            'probe; : >/met/{}; until set -- /met/*; [ $# = 4 ]; do sleep 1; done' | cut -d, -f1";
    run(script).prints(&["opens [0]", "opens [1]", "opens [2]", "opens [3]"]);
}

#[test]
#[ignore = "needs a guest with containers"]
fn dockers_container_has_ended_before_a_killed_steps_gpu_is_given_out() {
    let script = "become alice $STEP docker run --rm probe sleep 777 & until_true sleeps
        kill -9 $! $(pgrep -x stepkeeper); next_step; docker ps -aq";
    assert_lines(run_with_helper(script), &["ended"]);
}

#[test]
#[ignore = "needs a guest with containers"]
fn podman_gives_the_tasks_gpu_and_cpus() {
    let script =
        "alice $STEP podman run --rm --device nvidia.com/gpu=all --rootfs /srv/probe probe";
    assert_lines(run(script), &[ONLY_GPU_2]);
}

#[test]
#[ignore = "needs a guest with containers"]
fn apptainer_keeps_to_the_tasks_gpu_in_a_clean_environment() {
    let script = "alice $STEP apptainer exec --nv --cleanenv /srv/probe probe
        alice steprun --gres=none apptainer exec --nv --containall /srv/probe probe";
    let every_device = ["opens [0 1 2 3], uses [2], CPUs 3", "opens [0 1 2 3], uses [], CPUs 0-15"];
    assert_lines(run(script), &every_device);
}

#[test]
#[ignore = "needs a guest with containers"]
fn a_users_first_podman_leaves_its_pause_process() {
    let script = "(become bob steprun -G1 podman unshare true) 2>&1 | grep steprun
        pgrep -c -u bob -x 'podman pause'";
    assert_lines(run(script), &["1"]);
}

#[test]
#[ignore = "needs a guest with containers and minutes"]
fn the_table_of_switches_agrees_with_the_clients_own_help() {
    let switches =
        ContainerRuntime::of("docker".as_ref()).unwrap().syntax.as_ref().unwrap().switches;
    let help = run("docker run --help; podman run --help").succeeds().stdout;
    let mut checked = 0;
    // A line of help looks like "  -e, --env list     Set environment variables". A switch has no
    // type, such as `list`, after its name.
    for line in help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"))
    {
        let usage = line.trim_start().split("  ").next().unwrap();
        let (names, types): (Vec<&str>, Vec<&str>) =
            usage.split(' ').partition(|word| word.starts_with('-'));
        for name in names {
            let is_switch = switches.contains(&name.trim_end_matches(','));
            assert_eq!(is_switch, types.is_empty(), "{line}");
            checked += 1;
        }
    }
    assert!(checked > 200, "{help}");
}

#[test]
#[ignore = "needs a guest with containers and minutes"]
fn dockers_container_ends_at_the_time_limit_and_is_kept_without_rm() {
    let script = "become alice $STEP -t 0:20 --grace=1 docker run --name kept probe sleep 777 &
        until_true sleeps; next_step; wait $!; echo $?
        docker inspect -f '{{.State.Status}}' kept; docker rm kept";
    assert_lines(run(script), &["ended", "124", "exited", "kept"]);
}

#[test]
#[ignore = "needs a guest with containers and minutes"]
fn a_cancelled_steps_signal_reaches_dockers_container() {
    let script = "become alice $STEP docker run --rm probe \
            sh -c 'trap \"echo saved; exit 3\" TERM; sleep 777 & wait' &
        until_true sleeps; alice stepctl cancel 0; wait $!; echo $?; docker ps -aq";
    assert_lines(run(script), &["saved", "3"]);
}

#[test]
#[ignore = "needs a guest with containers and minutes"]
fn a_stopped_dockerd_does_not_hang_the_steps_end() {
    let script = "sed -i 's/timeout = 120/timeout = 15/' config.toml
        become alice $STEP docker run --rm probe sleep 777 & until_true sleeps
        daemon=$(cat /run/docker.pid); kill -STOP $daemon
        pkill -9 -u alice -x docker; wait $!; alice steprun -I --gpu-list=2 true; echo $?
        kill -CONT $daemon; next_step";
    assert_lines(run(script).says(&["cannot end the step's container"]), &["125", "ended"]);
}

#[test]
#[ignore = "needs a guest with containers and minutes"]
fn a_privileged_container_uses_only_the_tasks_gpu_and_cdi_names_work() {
    let script = "alice $STEP docker run --rm --privileged probe
        alice $STEP docker run --rm --device nvidia.com/gpu=all probe
        alice steprun --gres=none docker run --rm probe";
    let privileged = "opens [0 1 2 3], uses [2], CPUs 3";
    assert_lines(run(script), &[privileged, ONLY_GPU_2, "opens [], uses [], CPUs 0-15"]);
}

#[test]
#[ignore = "needs a guest with containers and minutes"]
fn wrappers_patterns_and_scripts_keep_to_the_right_gpu() {
    let script = "alice $STEP env A=1 timeout 600 docker run --rm --gpus all probe
        alice $STEP podman run --rm -e 'CUDA*' --rootfs /srv/probe probe
        alice steprun -G4 sh -c 'CUDA_VISIBLE_DEVICES=3 apptainer exec /srv/probe probe'";
    let scripts_choice = "opens [0 1 2 3], uses [3], CPUs 0-15";
    assert_lines(run(script), &[ONLY_GPU_2, ONLY_GPU_2, scripts_choice]);
}

#[test]
#[ignore = "needs a guest with containers and minutes"]
fn podman_and_apptainer_stay_behind_the_helpers_filter() {
    let script = "pkill -9 -u alice -x 'podman pause'
        alice $STEP podman run --rm --runtime runc --gpus all --rootfs /srv/probe probe
        pgrep -c -u alice -x 'podman pause'
        alice $STEP apptainer exec --cleanenv /srv/probe probe";
    assert_lines(run_with_helper(script), &[ONLY_GPU_2, "1", ONLY_GPU_2]);
}

#[test]
#[ignore = "needs a guest with containers and minutes"]
fn podmans_container_is_gone_after_its_step_is_killed() {
    let script = "become alice $STEP podman run --rm --rootfs /srv/probe sleep 777 &
        until_true sleeps; kill -9 $!; next_step; alice podman ps -aq
        become alice $STEP podman run --name kept --rootfs /srv/probe sleep 777 &
        until_true sleeps; kill -9 $!; next_step; alice podman ps -q; alice podman rm kept";
    assert_lines(run(script), &["ended", "ended", "kept"]);
}

#[test]
#[ignore = "needs a guest with containers and minutes"]
fn podmans_service_gives_the_tasks_gpu_and_ends_the_container() {
    // Started in the root cgroup, podman's service would move every process into a cgroup that only
    // root may read, where the later tests' rootless podman fails.
    let script = "mkdir -p /sys/fs/cgroup/podman-service
        (echo 0 >/sys/fs/cgroup/podman-service/cgroup.procs
            exec podman system service --time 0 unix://$PWD/socket >/dev/null 2>&1) & service=$!
        until_true '[ -S socket ]'; chmod 666 socket; export CONTAINER_HOST=unix://$PWD/socket
        become alice $STEP podman --remote run --rm --device nvidia.com/gpu=all \
            --rootfs /srv/probe sh -c 'probe; sleep 777; :' >out &
        until_true 'sleeps && [ -s out ]'; kill -9 $!; cat out; next_step; kill $service";
    assert_lines(run(script), &[ONLY_GPU_2, "ended"]);
}

#[test]
#[ignore = "needs a guest with containers and minutes"]
fn a_step_in_apptainer_with_a_clean_environment_is_nested() {
    let script = "cp $(command -v steprun) .
        alice steprun --gpu-list=2 apptainer exec -e -B /usr -B /usr/lib:/lib \
            -B /usr/lib64:/lib64 /srv/probe $PWD/steprun --config $PWD/config.toml \
            -I -G1 /usr/bin/printenv STEPRUN_STEP_ID STEPRUN_GPUS";
    assert_lines(run(script), &["0.0", "2"]);
}

#[test]
#[ignore = "needs a guest with containers under Slurm"]
fn a_container_has_its_steps_gpu_and_ends_with_a_cancelled_job() {
    let site = Site::new();
    site.command(project("tests/containers/guest/start")).run().succeeds();
    let job = "#!/bin/sh\nsteprun --gres=gpu:1 --gpu-list=1 --mem=100M docker run --rm probe \
        sh -c 'echo /dev/gpu*; exec sleep 777'";
    site.write("job", job);
    let script = "unset STEPRUN_CONFIG
        job=$(sbatch --parsable --gres=gpu:4 -c4 --mem=800M -o out job)
        until pgrep -fx 'sleep 777' >/dev/null || [ -z \"$(squeue -h)\" ]; do sleep 1; done
        docker ps -q -f label=steprun.job=$job | wc -l; scancel $job
        while [ \"$(squeue -h)\" ]; do sleep 1; done
        cat out >&2; grep ^/dev out; pgrep -fx 'sleep 777' || echo ended";
    site.shell(script).run().prints(&["1", "/dev/gpu1", "ended"]);
}
