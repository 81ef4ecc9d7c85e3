//! Tests that steprun uses a single child process to query the GPU driver for a whole launch, wait
//! or sweep, and replaces that process if it dies or hangs.

use support::isolated;

use crate::{lines, on_plain_gpus};

/// A shell function, `starts`, that prints how often NVML has been started since its last call.
const STARTS: &str = "starts() { wc -l </dev/shm/starts; rm /dev/shm/starts; }";

#[test]
fn a_launch_a_wait_and_a_sweep_each_start_the_driver_once() {
    isolated(|| {
        let script = format!(
            "{STARTS}
             looked() {{ for look in 1 2; do rm -f /dev/shm/asked$1; until_exists /dev/shm/asked$1; done; }}
             occupy 0 9000 C; occupy 1 9000 C; outsider=$!
             steprun --gres=gpu:2 true; starts
             steprun --gpu-memory=8G ./task part & until_exists part; looked 2; touch part.end
             wait $!; starts
             steprun --gpu-list=1 true & looked 1; kill $outsider; wait $outsider || wait $!; starts
             steprun --gres=gpu:0.5 --report --array=1-12 sleep 0.1; starts
             pgrep -c stepdriver || :"
        );
        assert_eq!(lines(on_plain_gpus(4, &script)), ["1", "1", "1", "1", "0"]);
    });
}

#[test]
fn in_a_managers_job_too_the_sizes_the_check_and_the_meter_share_one_start() {
    isolated(|| {
        let script =
            "export SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_CPUS_ON_NODE=1 SLURM_STEP_GPUS=0,1
            steprun --gpu-memory=8G ./task part & until_exists part
            rm /dev/shm/asked0; until_exists /dev/shm/asked0; touch part.end; wait
            wc -l </dev/shm/starts";
        assert_eq!(lines(on_plain_gpus(2, script)), ["1"]);
    });
}

#[test]
fn a_running_step_that_is_not_measured_keeps_no_driver_process() {
    isolated(|| {
        let script = "steprun --gres=gpu:1 sh -c 'pgrep -c stepdriver || :'
            PMI_RANK=0 PMI_SIZE=1 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1 \
                steprun --per-rank sh -c 'pgrep -c stepdriver || :'";
        assert_eq!(lines(on_plain_gpus(2, script)), ["0", "0"]);
    });
}

#[test]
fn the_timeout_governs_a_slow_start_and_an_unchecked_gpu_is_not_taken() {
    isolated(|| {
        let script = "occupy 0 9000 C; echo 11 >/dev/shm/slow
            STEPRUN_DRIVER_TIMEOUT=5 steprun -I --gres=gpu:1 printenv STEPRUN_GPUS || echo $?
            STEPRUN_DRIVER_TIMEOUT=100 steprun --gres=gpu:1 printenv STEPRUN_GPUS";
        let said =
            on_plain_gpus(2, script).says(&["could not be checked", "STEPRUN_DRIVER_TIMEOUT"]);
        assert_eq!(lines(said), ["125", "1"]);
    });
}

/// Returns shell commands that make the first read of GPU 0's procfs file take `seconds`. Later
/// reads are quick.
fn slow_procfs(seconds: u32) -> String {
    format!(
        "file=driver/nvidia/gpus/0000:01:00.0/information; mv $file information; mkfifo $file
         (exec 3>$file; mv information $file; sleep {seconds}; cat $file >&3) >/dev/null 2>&1 &"
    )
}

#[test]
fn the_timeout_governs_the_brief_wait_for_a_card_too() {
    isolated(|| {
        let step = "STEPRUN_DRIVER_TIMEOUT=3000 steprun --gres=gpu:1 printenv STEPRUN_GPUS";
        assert_eq!(lines(on_plain_gpus(2, &format!("{}\n{step}", slow_procfs(2)))), ["0"]);
    });
}

#[test]
fn a_step_that_names_a_slow_card_waits_for_it() {
    isolated(|| {
        let script = format!("{}\nsteprun --gpu-list=0 printenv STEPRUN_GPUS", slow_procfs(600));
        assert_eq!(lines(on_plain_gpus(2, &script)), ["0"]);
    });
}

#[test]
fn a_step_tries_a_slow_card_again_before_it_queues_for_a_busy_one() {
    isolated(|| {
        let step = "timeout 120 steprun --gres=gpu:1 printenv STEPRUN_GPUS; wc -l </dev/shm/starts";
        let script = format!("occupy 1 9000 C; {}\n{step}", slow_procfs(600));
        let said = on_plain_gpus(2, &script).says(&["the slow one is asked again"]);
        assert_eq!(lines(said), ["0", "1"]);
    });
}

#[test]
fn a_sweep_replaces_a_driver_process_that_has_died() {
    isolated(|| {
        // The sweep's third item kills the process that runs NVML. The sixth kills both of the
        // `stepdriver` processes, through which steprun asks the GPU driver.
        let script = "occupy 0 9000 C
            steprun --gres=gpu:1 --array=1-12 sh -c 'echo $STEPRUN_GPUS; case $0 in
                3) kill -9 $(tail -1 /dev/shm/starts);; 6) pkill -9 -x stepdriver;; esac' {} | uniq
            test $(wc -l </dev/shm/starts) -le 5";
        assert_eq!(lines(on_plain_gpus(2, script)), ["1"]);
    });
}

#[test]
fn one_waiter_watches_for_an_outsider_and_a_stopped_one_is_relieved() {
    isolated(|| {
        let script = "occupy 0 9000 C; outsider=$!
            steprun --gres=gpu:1 echo first & first=$!; until_waiting 1
            for count in 2 3 4; do steprun --gres=gpu:1 touch ran$count & until_waiting $count; done
            for look in 1 2; do rm /dev/shm/asked0; until_exists /dev/shm/asked0; done
            wc -l </dev/shm/starts
            kill -STOP $first; kill $outsider; wait $outsider || until_exists ran4
            echo passed; kill -CONT $first; wait";
        assert_eq!(lines(on_plain_gpus(1, script)), ["1", "passed", "first"]);
    });
}

/// A sweep whose items each print their GPU. They take 0.1 seconds each until one of them has been
/// given GPU 0.
const UNTIL_GPU_0: &str = "steprun --gres=gpu:1 --array=1-150%1 sh -c \
    'rm -f /dev/shm/stuck0; [ -e used ] || sleep 0.1; [ $STEPRUN_GPUS = 1 ] || touch used; \
     echo $STEPRUN_GPUS' | uniq";

#[test]
fn a_card_that_is_slow_as_a_sweep_starts_is_tried_again() {
    isolated(|| {
        for slow_once in [slow_procfs(600), "touch /dev/shm/stuck0".into()] {
            let script = format!("{slow_once}\nSTEPRUN_DRIVER_TIMEOUT=4 {UNTIL_GPU_0} | tail -1");
            assert_eq!(lines(on_plain_gpus(2, &script)), ["0"], "{slow_once}");
        }
    });
}
