//! Tests that a step gets only a GPU that the driver shows to be free and healthy.

use support::{StandInDriver, isolated};

use crate::{lines, on_plain_gpus};

const ONE_GPU: &str = "steprun -I --gres=gpu:1 printenv STEPRUN_GPUS";
/// Prints the state of each GPU on one line.
const STATES: &str = "stepctl gpus | awk '/^[0-9]+  / { print $3 }' | xargs";
/// The variables that MPICH's launcher gives to rank `$rank` of a job with two ranks.
const AS_RANK: &str = "PMI_RANK=$rank PMI_SIZE=2 MPI_LOCALRANKID=$rank MPI_LOCALNRANKS=2";

fn uuid(gpu: usize) -> String {
    format!("GPU-{}", StandInDriver::uuid(gpu))
}

#[test]
fn steps_sweeps_and_dry_runs_pass_over_a_card_that_the_driver_calls_faulty() {
    isolated(|| {
        for (state, cause) in
            [("lost", "fell off the bus"), ("reset", "needs a reset"), ("prohibited", "PROHIBITED")]
        {
            let script = format!(
                "touch /dev/shm/{state}0; {STATES}
                 steprun --gres=gpu:1 printenv CUDA_VISIBLE_DEVICES
                 steprun --gres=gpu:1 --overlap printenv STEPRUN_GPUS
                 steprun --gres=gpu:1 --dry-run --json | grep -c {}
                 steprun --gres=gpu:1 --array=1-6 printenv STEPRUN_GPUS | sort -u
                 steprun --gpu-list=0 true || echo $?
                 steprun --gres=gpu:2 true || echo $?",
                uuid(1)
            );
            let said = on_plain_gpus(2, &script).says(&["GPU 0 cannot be used", cause]);
            assert_eq!(lines(said), ["fault free", &uuid(1), "1", "1", "1", "125", "125"]);
        }
    });
}

#[test]
fn a_step_that_deals_out_inherited_gpus_puts_no_task_on_a_lost_card_and_waits_for_nobody() {
    isolated(|| {
        let script = "touch /dev/shm/lost0; occupy 2 9000 C
            steprun -I -O --mpi=torch printenv WORLD_SIZE
            steprun -I -O -n2 --gpu-bind=single:1 printenv STEPRUN_GPUS | sort";
        let said = on_plain_gpus(3, script).says(&["GPU 0 cannot be used"]);
        assert_eq!(lines(said), ["2", "2", "1", "2"]);
    });
}

#[test]
fn a_step_in_a_managers_job_passes_over_a_lost_card_too() {
    isolated(|| {
        let script = "touch /dev/shm/lost0; occupy 1 9000 C
            export SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_CPUS_ON_NODE=1 SLURM_STEP_GPUS=0,1
            CUDA_VISIBLE_DEVICES=0,1 steprun -I --gres=gpu:1 printenv STEPRUN_GPUS";
        assert_eq!(lines(on_plain_gpus(2, script)), ["1"]);
    });
}

#[test]
fn a_card_that_is_lost_during_a_sweep_gets_no_more_items() {
    isolated(|| {
        let script = "steprun --gres=gpu:1 --array=1-4%1 \
            sh -c 'echo $STEPRUN_GPUS; touch /dev/shm/lost0'";
        assert_eq!(lines(on_plain_gpus(2, script)), ["0", "1", "1", "1"]);
    });
}

#[test]
fn a_card_that_failed_at_boot_is_a_fault_and_the_others_are_named_by_uuid() {
    isolated(|| {
        let script = "touch /dev/shm/failed1
            sed -i '/UUID/s/GPU-.*/GPU-????????-????/' driver/nvidia/gpus/0000:02:00.0/information
            steprun --gpu-list=1 true || echo $?
            steprun --gpu-list=3 printenv CUDA_VISIBLE_DEVICES
            steprun printenv CUDA_VISIBLE_DEVICES";
        let said = on_plain_gpus(4, script).says(&["GPU 1 cannot be used", "fails to start"]);
        assert_eq!(lines(said), ["125", &uuid(3), &[0, 2, 3].map(uuid).join(",")]);
    });
}

#[test]
fn a_desktops_programs_are_not_use_but_an_idle_gpu_goes_first() {
    isolated(|| {
        let script = format!(
            "occupy 0 51 C+G; occupy 0 596 C+G; occupy 0 300 G; {STATES}; {ONE_GPU}
             steprun -I --gpu-list=0 printenv STEPRUN_GPUS
             steprun -I --gpu-list=0 --gpu-memory=16G printenv STEPRUN_GPUS"
        );
        assert_eq!(lines(on_plain_gpus(2, &script)), ["free free", "1", "0", "0"]);
    });
}

#[test]
fn a_step_that_waits_for_an_outsider_names_the_setting_that_would_let_it_start() {
    isolated(|| {
        let script = "occupy 0 51 C; outsider=$!
            steprun --gres=gpu:1 echo started & until_waiting 1; kill $outsider; wait $outsider || wait";
        let said = on_plain_gpus(1, script).says(&["sleep, process", "gres.outsiders"]);
        assert_eq!(lines(said), ["started"]);
    });
}

#[test]
fn memory_with_no_listed_process_and_large_graphics_programs_are_use() {
    isolated(|| {
        let script = format!(
            "occupy 0 15000 unlisted; occupy 1 9000 G; occupy 2 400 unlisted
             for worker in $(seq 12); do occupy 3 500 G; done
             {STATES}; {ONE_GPU}
             steprun -I --gpu-list=0 --gpu-memory=4G true || echo $?"
        );
        let said = on_plain_gpus(5, &script).says(&["a process that cannot be seen from here"]);
        assert_eq!(lines(said), ["outsider outsider outsider outsider free", "4", "125"]);
    });
}

#[test]
fn memory_that_linux_keeps_on_a_gpu_that_is_a_numa_node_is_not_use() {
    isolated(|| {
        let script = format!(
            "touch driver/nvidia/gpus/0000:01:00.0/numa_status; occupy 0 9000 unlisted; {ONE_GPU}"
        );
        assert_eq!(lines(on_plain_gpus(2, &script)), ["0"]);
    });
}

#[test]
fn only_a_step_that_holds_the_gpu_in_this_ledger_explains_its_use() {
    isolated(|| {
        let script = format!(
            "on_gpu_0() {{
                 name=$1; shift
                 \"$@\" env STEPRUN_GPUS=0 ./task $name 15 & until_exists $name
                 {ONE_GPU}; touch $name.end; wait
             }}
             on_gpu_0 inheriting steprun
             on_gpu_0 straying steprun --gpu-list=2
             sed 's|/state|/other|' config.toml >other.toml
             on_gpu_0 elsewhere steprun --config other.toml --gres=gpu:1
             sh -c '. ./functions; use 0 15; {ONE_GPU}; :'"
        );
        assert_eq!(lines(on_plain_gpus(3, &script)), ["1", "1", "1", "1"]);
    });
}

#[test]
fn a_step_does_not_wait_for_the_notebook_that_started_it() {
    isolated(|| {
        let script = "sh -c '. ./functions; use 0 9
            steprun --gres=gpu:1 true || echo $?; steprun --gpu-memory=4G echo fits; :'";
        let said = on_plain_gpus(1, script).says(&["that process started this step"]);
        assert_eq!(lines(said), ["125", "fits"]);
    });
}

#[test]
fn all_ranks_of_a_launch_keep_off_the_same_gpus() {
    isolated(|| {
        for (trouble, named) in [
            ("occupy 0 9000 C", "1".to_owned()),
            ("occupy 0 51 C+G", "1".to_owned()),
            ("touch /dev/shm/lost0", uuid(1)),
        ] {
            // The loop starts rank 1 only once rank 0's task is using the GPU, so rank 1 finds that
            // GPU busy.
            let script = format!(
                "{trouble}
                 for rank in 0 1; do
                     {AS_RANK} steprun --per-rank --gres=gpu:1 \
                         sh -c \"printenv CUDA_VISIBLE_DEVICES; exec ./task rank$rank\" &
                     until_exists rank$rank
                 done
                 touch rank0.end rank1.end"
            );
            assert_eq!(lines(on_plain_gpus(2, &script)), [named.clone(), named], "{trouble}");
        }
    });
}

#[test]
fn a_step_whose_processes_have_foreign_ids_is_measured_and_is_not_its_own_outsider() {
    isolated(|| {
        let script = format!(
            "touch /dev/shm/gvisor
             steprun --report --gres=gpu:1 ./task whole 3 & until_exists whole
             steprun --gpu-memory=6G ./task part 5 & until_exists part
             stepctl gpus | grep -c 'outside steprun' || :
             steprun -I --gpu-memory=10G printenv STEPRUN_GPUS
             for sample in 1 2 3; do rm /dev/shm/asked0; until_exists /dev/shm/asked0; done
             touch whole.end part.end; wait; {STATES}"
        );
        let said = on_plain_gpus(2, &script).says(&["busy 50%, peak memory 3G"]);
        assert!(!said.stderr.contains("outside steprun"), "{said:#?}");
        assert_eq!(lines(said), ["0", "1", "free free"]);
    });
}

#[test]
fn a_card_in_exclusive_mode_has_one_holder() {
    isolated(|| {
        let script = "touch /dev/shm/exclusive0 /dev/shm/exclusive1 /dev/shm/exclusive2
            occupy 2 500 C
            for name in a b; do
                steprun --gres=gpu:0.25 ./task $name & until_exists $name; cat $name
            done
            steprun -I --gres=gpu:0.25 true || echo $?
            touch a.end b.end";
        let said = on_plain_gpus(3, script).says(&["one process at a time"]);
        assert_eq!(lines(said), ["0", "1", "125"]);
    });
}

#[test]
fn a_gpu_with_no_memory_of_its_own_has_parts_of_the_systems() {
    isolated(|| {
        let script = "touch /dev/shm/unified0
            steprun --gres=gpu:0.6 ./task a 0 & until_exists a
            steprun -I --gres=gpu:0.3 echo fits; steprun -I --gres=gpu:0.6 true || echo $?
            stepctl gpus --json | sed -n 's/.*\"memory_bytes\": \\([0-9]*\\).*/\\1/p'; touch a.end";
        let system = nix::sys::sysinfo::sysinfo().unwrap().ram_total().to_string();
        assert_eq!(lines(on_plain_gpus(1, script)), ["fits", "125", &system]);
    });
}

#[test]
fn when_nvml_cannot_start_no_gpu_is_free_and_with_no_library_all_are() {
    isolated(|| {
        let script = format!(
            "touch /dev/shm/mismatch; {STATES}; stepctl gpus | grep -c 'different versions'
             steprun --gres=gpu:1 true || echo $?
             LD_LIBRARY_PATH= {ONE_GPU}"
        );
        let said = on_plain_gpus(1, &script).says(&["GPU 0 cannot be used", "different versions"]);
        assert_eq!(lines(said), ["fault", "1", "125", "0"]);
    });
}

#[test]
fn a_step_in_a_container_with_a_state_directory_of_its_own_is_only_an_outsider() {
    isolated(|| {
        let script = "mkdir shm; sed -i 's|/state|/shm/state|' config.toml
            unshare --mount sh -c \
                'mount -t tmpfs none shm; exec steprun --gres=gpu:1 ./task inside' &
            until_exists inside
            steprun -I --gres=gpu:1 printenv STEPRUN_GPUS; touch inside.end; wait";
        assert_eq!(lines(on_plain_gpus(2, script)), ["1"]);
    });
}

#[test]
fn a_measured_step_is_warned_once_of_an_outsider_and_not_of_another_part() {
    isolated(|| {
        let script = "looked() { for look in 1 2 3; do rm /dev/shm/asked0; until_exists /dev/shm/asked0; done; }
            steprun --gpu-memory=4G ./task mine 2>said & until_exists mine; looked
            steprun --gpu-memory=4G ./task neighbour & until_exists neighbour
            occupy 0 2000 C; until_true 'grep -q outside said'; looked; cat said
            touch mine.end neighbour.end";
        let said = lines(on_plain_gpus(1, script));
        let expected = "GPU 0, which this step holds, is also used outside steprun by root's sleep";
        assert!(matches!(&said[..], [only] if only.contains(expected)), "{said:?}");
    });
}

#[test]
fn the_check_mentions_persistence_mode_where_it_is_off_and_fails_on_a_card_that_needs_a_reset() {
    isolated(|| {
        let script = "stepctl check | grep -c 'persistence mode is off on GPUs 0-1'
            touch /dev/shm/persistent; stepctl check | grep -c persistence || :
            touch /dev/shm/reset1; stepctl check >said || echo $?; grep -c 'GPU 1: .*needs a reset' said";
        assert_eq!(lines(on_plain_gpus(2, script)), ["1", "0", "1", "1"]);
    });
}

#[test]
fn the_starter_gives_a_job_that_counts_its_gpus_one_that_is_free_and_sound() {
    isolated(|| {
        let script = "occupy 0 9000 C; touch /dev/shm/lost1
            mount -t tmpfs none /etc; install -D -m 644 config.toml /etc/steprun/config.toml
            PBS_JOBID=1 STEPRUN_STARTER_GPUS=1 steprun-starter \
                sh -c 'printenv CUDA_VISIBLE_DEVICES; grep -lx stepdriver /proc/[0-9]*/comm || :'";
        assert_eq!(lines(on_plain_gpus(3, script)), [uuid(2)]);
    });
}

#[test]
fn a_display_card_gets_only_the_steps_that_name_it() {
    isolated(|| {
        let script = "touch /dev/shm/small0
            sed -i 's/Tesla T4/NVIDIA T400/' driver/nvidia/gpus/0000:01:00.0/information
            steprun --gres=gpu:1 printenv STEPRUN_GPUS
            steprun -O --mpi=torch sh -c 'echo $WORLD_SIZE on $STEPRUN_GPUS'
            steprun --gres=gpu:1 --array=1-6 sh -c 'echo $STEPRUN_GPUS; sleep 0.2' | grep -c 0 || :
            steprun --gres=gpu:t400:1 printenv STEPRUN_GPUS
            CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=0,2 steprun printenv STEPRUN_GPUS
            occupy 2 9000 C; steprun steprun -I --gres=gpu:2 true || echo $?";
        let said = lines(on_plain_gpus(3, script));
        assert_eq!(said, ["1", "2 on 1,2", "2 on 1,2", "0", "0", "0,2", "125"]);
    });
}

#[test]
fn the_check_fails_on_a_card_whose_compute_mode_is_prohibited_but_not_exclusive() {
    isolated(|| {
        let script = "touch /dev/shm/exclusive0; stepctl check >said; echo $?
            touch /dev/shm/prohibited1; stepctl check >said || echo $?; grep -c 'GPU 1: .*PROHIBITED' said";
        assert_eq!(lines(on_plain_gpus(2, script)), ["0", "1", "1"]);
    });
}
