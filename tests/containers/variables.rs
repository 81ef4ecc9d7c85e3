//! Tests of the environment variables that every task gets for the containers that it may start.

use support::{Run, Site, StandInDriver};

const SHOW: &str = "echo ${STEPRUN_GPU_UUIDS-unset}/$NVIDIA_VISIBLE_DEVICES/${APPTAINERENV_CUDA_VISIBLE_DEVICES-unset}";

#[test]
fn a_task_has_its_gpus_in_the_variables_that_runtimes_read() {
    let site = Site::new().with_gpus(2);
    site.script("--gpu-list=1", SHOW).run().prints(&["unset/1/1"]);
    site.script("--gres=none", SHOW).run().prints(&["/none/unset"]);
    site.script("-G2 steprun --gpu-list=0", SHOW).run().prints(&["unset/0/0"]);
}

#[test]
fn apptainers_copy_is_set_only_where_a_container_needs_it() {
    let site = Site::new().with_gpus(3);
    site.write("show", "#!/bin/sh\necho ${APPTAINERENV_CUDA_VISIBLE_DEVICES-unset}.");
    site.shell("install show apptainer").run().succeeds();
    for (command, copy) in [
        ("steprun -G3 sh show", "unset."),
        ("steprun --gpu-list=1 steprun --gres=none sh show", "unset."),
        ("LSB_JOBID=1 CUDA_VISIBLE_DEVICES=1 steprun-starter sh show", "unset."),
        ("steprun --gpu-list=1,2 sh show", "1,2."),
        ("steprun --gpu-list=1,2 sh -c 'CUDA_VISIBLE_DEVICES=2 steprun ./apptainer exec'", "2."),
        ("steprun --gres=none nice ./apptainer exec", "."),
    ] {
        site.shell(command).run().prints(&[copy]);
    }
}

#[test]
fn a_part_of_a_gpu_keeps_frameworks_within_it_in_apptainer_too() {
    let site = Site::new().with_gpus(1).of_16g_each();
    let step =
        site.steprun("--gpu-memory=4G printenv APPTAINERENV_TF_FORCE_GPU_ALLOW_GROWTH").run();
    step.prints(&["true"]);
}

#[test]
fn a_step_that_has_lost_the_tasks_variables_is_still_nested() {
    let site = Site::new().with_gpus(2);
    let inner = format!("env -i {}/steprun --config config.toml", support::programs().display());
    let show = "/usr/bin/printenv STEPRUN_STEP_ID STEPRUN_GPUS";
    site.steprun(&format!("--gpu-list=1 {inner} -I -G1 {show}")).run().prints(&["0.0", "1"]);
    let twice = format!("--gpu-list=1 {inner} -G1 {inner} -I -G1 {show}");
    site.steprun(&twice).run().prints(&["1.0.0", "1"]);
}

/// Runs `script` on a stand-in driver with two GPUs, and returns its output with their UUIDs
/// replaced by `A` and `B`.
fn on_two_gpus(site: &Site, script: &str) -> String {
    let driver = StandInDriver { gpus: 2, fault: "", real_devices: true };
    site.write("show", SHOW);
    let output = driver.shell(site, script).run().succeeds().stdout;
    output
        .replace(&format!("GPU-{}", StandInDriver::uuid(0)), "A")
        .replace(&format!("GPU-{}", StandInDriver::uuid(1)), "B")
}

#[test]
#[ignore = "needs root and a C compiler"]
fn runtimes_are_given_uuids_where_those_are_known() {
    let script = "steprun --gpu-list=1 sh show
        steprun -On2 --gpus-per-task=1 --gpu-visible=step sh show | sort";
    let shown = on_two_gpus(&Site::new().discovering_gpus(), script);
    assert_eq!(shown, "B/B/1\nA/A,B/unset\nB/A,B/unset\n");
}

#[test]
#[ignore = "needs root and a C compiler"]
fn a_script_that_a_filter_keeps_to_its_gpus_has_no_copy_for_apptainer() {
    let site = Site::confined().discovering_gpus();
    assert_eq!(on_two_gpus(&site, "steprun --gpu-list=1 sh show"), "B/B/unset\n");
}

#[test]
#[ignore = "needs root and a C compiler"]
fn behind_a_filter_a_task_that_can_reach_a_daemon_gets_uuids() {
    let script = "export DOCKER_HOST=unix://$PWD/socket
        for flags in --gpu-list=1 '--gpu-list=1 --gpu-ids=index' -G2; do
            steprun $flags printenv CUDA_VISIBLE_DEVICES
        done";
    assert_eq!(on_two_gpus(&Site::confined().discovering_gpus(), script), "B\n0\n0,1\n");
}
