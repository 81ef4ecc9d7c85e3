//! Tests of containers that Docker's daemon runs outside the step's process tree, with scripts in
//! place of Docker's client and daemon.

use support::{Outcome, Run, Site, StandInDriver, isolated};

/// A stand-in for Docker's client. `docker run` leaves a request for `serve` in [`DAEMON`], which
/// then runs `./container`. While the file `hung` exists, no command answers.
const CLIENT: &str = r#"#!/bin/sh
while [ -e hung ]; do sleep 0.05; done
case $1 in
info) [ ! -e down ] || { echo Cannot connect to the Docker daemon >&2; exit 1; }
    cat info ;;
run) printf '%s\n' "$@" >request.new; mv request.new request; exec sleep infinity ;;
ps) [ ! -e pid ] || echo abc ;;
kill) kill -9 "$(cat pid)"; rm pid ;;
esac
"#;

/// Shell functions for the tests' scripts, among them `serve`, which stands in for Docker's daemon.
const DAEMON: &str = r#"
    until_true() {
        for _ in $(seq 6000); do ! eval "$1" || return 0; sleep 0.02; done
        echo "never true: $1" >&2; exit 1
    }
    serve() {
        until_true '[ -e request ]'
        prlimit $(sed -n 's/^\(locks\|rttime\)=\(.*\):-1/--\1=\2:/p' request) \
            sh -c ". ./container; echo \$\$ >pid.new; mv pid.new pid; exec sleep infinity" >/dev/null 2>&1 &
        until_true '[ -e pid ]'
    }
    gpu() { if steprun -I -G1 true 2>/dev/null; then echo free; else echo held; fi; }
    PATH=$PWD:$PATH
"#;

fn with_docker(site: Site) -> Site {
    site.write("client", CLIENT);
    // A child process copies the script to `docker`. If this process wrote it, a fork by another
    // test's thread could keep it open for writing, and running it would fail with `ETXTBSY`.
    site.shell("install client docker").run().succeeds();
    site.write("info", r#"{"CPUSet": true, "MemoryLimit": true}"#);
    site.write("container", "");
    site
}

fn site() -> Site {
    with_docker(Site::new().with_gpus(1))
}

fn run(site: &Site, script: &str) -> Outcome {
    site.shell(&format!("{DAEMON}\n{script}")).run()
}

#[track_caller]
fn assert_lines(outcome: Outcome, expected: &[&str]) {
    assert_eq!(outcome.stdout.lines().collect::<Vec<_>>(), expected, "{outcome:#?}");
}

#[test]
fn a_daemon_that_is_down_or_hung_is_an_error_and_no_task_starts() {
    isolated(|| {
        let site = site();
        run(&site, "touch down; steprun -G1 docker run image")
            .is_refused(&["docker cannot start a container now", "Cannot connect"]);
        let site = site.set("containers.timeout", "1");
        run(&site, "touch hung; steprun -G1 docker run image").is_refused(&["no answer in 1 s"]);
        assert!(!site.path("request").exists());
    });
}

#[test]
fn a_runtime_that_is_not_installed_is_like_any_missing_program() {
    Site::new().steprun("/nowhere/docker run image").run().exits(127);
}

#[test]
fn a_daemon_with_no_memory_controller_is_warned_of() {
    let site = site();
    site.write("info", r#"{"CPUSet": true}"#);
    site.write("client", CLIENT.replace("exec sleep infinity", ""));
    run(&site, "install client docker; steprun --mem=1G docker run image")
        .succeeds()
        .says(&["not kept to the task's memory"]);
}

/// Returns the arguments that the script's `docker run` was given, one on each line.
fn request_of(site: &Site, script: &str) -> String {
    site.write("client", CLIENT.replace("exec sleep infinity", ""));
    run(site, &format!("install client docker; {script}; cat request")).succeeds().stdout
}

#[test]
fn a_task_with_no_path_still_has_its_container_confined() {
    let request = request_of(&site(), "steprun -G1 --export=NONE docker run image");
    assert!(request.contains("--device\n/dev/zero\n"), "{request}");
}

#[test]
fn a_scripts_container_is_told_to_keep_within_the_steps_part() {
    let site = with_docker(Site::new().with_gpus(1).of_16g_each());
    let request = request_of(&site, "steprun --gpu-memory=4G sh -c 'steprun docker run image'");
    assert!(request.contains("--env\nXLA_CLIENT_MEM_FRACTION\n"), "{request}");
}

#[test]
fn however_the_step_ends_its_container_ends_before_its_gpu_is_free() {
    isolated(|| {
        for (step, end) in [
            ("docker run image", "stepctl cancel 0"),
            ("docker run image", "kill -9 $step"),
            ("docker run image", "pkill -9 -x stepkeeper"),
            ("docker run image", "kill -9 $step $(pgrep -x stepkeeper)"),
            ("env A=1 timeout 600 docker run image", "kill -9 $step"),
            ("sh -c 'steprun docker run image; :'", "kill -9 $step"),
        ] {
            // Docker's daemon hangs while the step is being ended. The step must wait for the
            // daemon, and keep its GPU meanwhile.
            let script = format!(
                "steprun -G1 {step} & step=$!; serve; touch hung; {end} &
                 until_true 'pgrep -f \"docker ps\" >/dev/null'; gpu
                 rm hung; steprun -G1 sh -c '[ -e pid ] || echo ended'"
            );
            assert_lines(run(&site(), &script), &["held", "ended"]);
        }
    });
}

#[test]
fn a_hung_daemon_lets_the_step_end_and_the_hold_lasts_as_long_as_the_container() {
    isolated(|| {
        let site = site().set("containers.timeout", "5");
        let script = "steprun -G1 docker run image & step=$!; serve; touch hung
            kill $step; wait $step; echo $?; gpu; stepctl steps | grep -o orphaned | head -n 1
            rm hung; steprun -G1 sh -c '[ -e pid ] || echo ended'";
        let outcome = run(&site, script).says(&["cannot end the step's container", "no answer"]);
        assert_lines(outcome, &["143", "held", "orphaned", "ended"]);
    });
}

#[test]
fn the_hold_outlasts_a_daemon_that_hangs_before_the_container_has_a_process() {
    isolated(|| {
        // Docker's stand-in hangs in two ways: either every command hangs, or `docker ps` lists the
        // container and only `docker kill` and `docker rm` hang.
        let hangs_except_ps = CLIENT
            .replace("while [ -e hung ]", "while [ -e hung ] && [ $1 != ps ]")
            .replace("[ ! -e pid ] ||", "[ ! -e pid ] && [ ! -e hung ] ||");
        for client in [CLIENT, &hangs_except_ps] {
            let site = site().set("containers.timeout", "3");
            site.write("client", client);
            let script = "install client docker; steprun -G1 docker run image & step=$!
                until_true '[ -e request ]'; touch hung; kill $step; wait $step; gpu
                serve; rm hung; steprun -G1 sh -c '[ -e pid ] || echo ended'";
            assert_lines(run(&site, script).says(&["keeps its hold"]), &["held", "ended"]);
        }
    });
}

#[test]
fn a_daemon_that_has_gone_and_left_no_process_keeps_no_hold() {
    isolated(|| {
        let site = site();
        site.write("client", CLIENT.replace("ps) ", "ps) exit 1; "));
        let script = "install client docker; steprun -G1 docker run image & step=$!
            until_true '[ -e request ]'; kill $step; wait $step; steprun -G1 echo free";
        assert_lines(run(&site, script), &["free"]);
    });
}

#[test]
fn a_context_that_leads_to_another_host_is_refused() {
    let site = site();
    site.write("info", r#"{"Name": "other.invalid", "ClientInfo": {"Context": "lab"}}"#);
    run(&site, "steprun -G1 docker run image").is_refused(&["on another host, other.invalid"]);
    site.write("info", r#"{"Name": "other.invalid", "ClientInfo": {"Context": "default"}}"#);
    assert!(request_of(&site, "steprun -G1 docker run image").contains("/dev/zero"));
}

#[test]
fn the_containers_of_a_scripts_tasks_divide_the_steps_memory() {
    let site = site();
    let client = "#!/bin/sh\ncase $1 in info) cat info ;; run) echo \"$*\" | grep -o 'memory [0-9]*' ;; esac";
    site.write("client", client);
    for (inner, mebibytes) in [("", 128), ("steprun", 128), ("--mem=100M", 100)] {
        let script = format!(
            "install client docker; steprun -O -n2 --mem=256M sh -c 'steprun {inner} docker run x'"
        );
        let limit = format!("memory {}", mebibytes << 20);
        assert_lines(run(&site, &script), &[&limit, &limit]);
    }
}

#[test]
fn a_container_that_is_deaf_to_a_managers_sigterm_is_killed_before_the_guard_would_be() {
    isolated(|| {
        let script = "echo KillWait=1 >slurm.conf; export SLURM_CONF=$PWD/slurm.conf
            sed -i 's/exec sleep/exec env --ignore-signal=TERM sleep/' docker
            echo '{\"job\": \"7\"}' >job; steprun --allocation job -G1 docker run image & step=$!
            serve; until_true 'pgrep -c -x sleep | grep -qx 2'; kill $step
            until_true '[ ! -e pid ]'; echo ended; kill -9 $step";
        assert_lines(run(&site(), script), &["ended"]);
    });
}

#[test]
fn a_rank_of_per_rank_has_its_container_guarded() {
    isolated(|| {
        let script = "export OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1
            export OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=1
            steprun --per-rank --gpus-per-task=1 docker run image & rank=$!; serve
            grep -x /dev/zero request; kill -9 $rank; until_true '[ ! -e pid ]'; echo ended";
        assert_lines(run(&site(), script), &["/dev/zero", "ended"]);
    });
}

#[test]
fn podmans_pause_process_is_left_alone() {
    isolated(|| {
        let script = "cp /bin/sleep 'podman pause'
            steprun -G1 --grace=600 sh -c 'setsid \"./podman pause\" 600 >/dev/null 2>&1 &
                until pgrep -x \"podman pause\" >/dev/null; do sleep 0.02; done'
            pgrep -c -x 'podman pause'; gpu";
        assert_lines(run(&site(), script), &["1", "free"]);
    });
}

#[test]
#[ignore = "needs root and a C compiler"]
fn a_containers_use_of_the_gpu_is_the_steps() {
    isolated(|| {
        let site = with_docker(Site::new().discovering_gpus());
        site.write("container", "echo $((6 << 30)) >/dev/shm/use0.$$");
        let script = format!(
            "{DAEMON}
             steprun --gpu-memory=8G docker run image & step=$!; serve
             stepctl gpus | grep -c outsider || :
             steprun -I --gpu-memory=8G echo beside; kill $step; wait $step || :
             rm request /dev/shm/use0.*
             steprun --gpu-memory=4G --report docker run image & step=$!; serve
             wait $step || echo $?"
        );
        let driver = StandInDriver { gpus: 1, fault: "", real_devices: true };
        let outcome = driver.shell(&site, &script).run().says(&["it uses 6G on GPU 0"]);
        assert_lines(outcome, &["0", "beside", "137"]);
    });
}

#[test]
fn the_container_of_a_sweeps_item_ends_before_its_gpu_is_free() {
    isolated(|| {
        // The sweep has the step id 0, and its only item has the step id 1.
        for end in
            ["stepctl cancel 0", "stepctl cancel 1", "kill -9 $sweep", "pkill -9 -x stepkeeper"]
        {
            let script = format!(
                r#"steprun -Q --array=1 -G1 docker run image 2>/dev/null & sweep=$!
                serve; gpu; {end}
                steprun -Q -G1 sh -c '[ -e pid ] || echo ended'"#
            );
            assert_lines(run(&site(), &script), &["held", "ended"]);
        }
    });
}
