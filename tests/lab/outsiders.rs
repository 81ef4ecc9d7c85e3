//! Tests of how steps treat a GPU on which someone has started a program without steprun.

use support::isolated;

use crate::{lines, on_gpus};

const BY_HAND: &str = "bob env STEPRUN_GPUS=0 ./task bobs 9 & until_exists bobs";

#[test]
#[ignore = "needs root and a C compiler"]
fn a_step_takes_another_gpu_or_waits_and_names_who_is_there() {
    isolated(|| {
        let said = on_gpus(
            3,
            &format!(
                "{BY_HAND}; rm -f /dev/shm/asked?
                 ada steprun --gres=gpu:1 printenv STEPRUN_GPUS; ls /dev/shm | grep asked
                 ada steprun --gpu-list=0 printenv STEPRUN_GPUS & until_waiting 1
                 ada stepctl gpus | grep -c 'outsider.*9G/16G.*50%.*7002.s task, process'
                 ada stepctl gpus --json | grep -c '\"uid\": 7002'
                 touch bobs.end; wait"
            ),
        );
        let said = said.says(&["GPU 0 is used outside steprun by 7002's task, process"]);
        assert_eq!(lines(said), ["1", "asked0", "asked1", "asked2", "1", "1", "0"]);
    });
}

#[test]
#[ignore = "needs root and a C compiler"]
fn a_managers_job_has_no_outsiders_and_a_site_can_ignore_all() {
    isolated(|| {
        let step = "steprun -I --gres=gpu:1 printenv STEPRUN_GPUS";
        let script = format!(
            "{BY_HAND}; ada {step} || echo $?
             echo {{}} >job; ada steprun --allocation job -I --gres=gpu:1 echo job
             sed -i '1i gres.outsiders = \"ignore\"' config.toml; ada {step}
             touch bobs.end; wait"
        );
        assert_eq!(lines(on_gpus(1, &script)), ["125", "job", "0"]);
    });
}

#[test]
#[ignore = "needs root and a C compiler"]
fn a_step_behind_steps_asks_no_driver_and_waits_out_one_that_hangs() {
    isolated(|| {
        let script = "bob steprun --gres=gpu:1 ./task held & until_exists held
            rm /dev/shm/asked0; export STEPRUN_DRIVER_TIMEOUT=3
            ada steprun --gres=gpu:1 echo started 2>said & until_waiting 1
            switches() { grep ^voluntary /proc/$(pgrep -n -x steprun)/status; }
            until_true 'before=$(switches); sleep 2.5; [ \"$(switches)\" = \"$before\" ]'
            ls /dev/shm | grep -c asked || :
            touch /dev/shm/hang held.end
            until_true 'grep -q \"GPU 0 could not be checked.*did not answer in 3 s\" said'
            echo recovered; rm /dev/shm/hang; wait";
        assert_eq!(lines(on_gpus(1, script)), ["0", "recovered", "started"]);
    });
}

#[test]
#[ignore = "needs root and a C compiler"]
fn a_large_step_keeps_no_gpu_free_while_an_outsider_is_in_its_way() {
    isolated(|| {
        // Ada's step of three GPUs first waits for Bob's step, then also for a process outside
        // steprun, and then again for Bob's step alone.
        let script = format!(
            "bob steprun --gpu-list=2 ./task held & until_exists held
             ada steprun -G3 ./task large & until_waiting 1
             bob steprun -I -G1 true || echo $?
             {BY_HAND}
             bob steprun -G1 printenv STEPRUN_GPUS
             touch bobs.end; until_true '! bob steprun -I -G1 true'
             touch held.end; until_exists large; touch large.end; wait"
        );
        let said = on_gpus(3, &script).says(&["is now waiting", "GPU 0 is used outside steprun"]);
        assert_eq!(lines(said), ["125", "1"]);
    });
}
