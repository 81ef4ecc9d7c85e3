//! `stepctl check --live`.

use std::fs;

use crate::job::{Job, confined_site};
use crate::support::{Outcome, Run, Site, isolated, project};

#[track_caller]
fn assert_shows(outcome: &Outcome, lines: &[&str]) {
    for line in lines {
        assert!(
            outcome.stdout.contains(line),
            "no {line:?} in\n{}{}",
            outcome.stdout,
            outcome.stderr
        );
    }
}

fn uuid(gpu: usize) -> String {
    let byte = |byte: usize| {
        format!("{}{gpu}{byte:x}", if [4, 6, 8, 10].contains(&byte) { "-" } else { "" })
    };
    (0..16).map(byte).collect()
}

/// Three NVIDIA GPUs whose minor numbers run against PCI order, seen only in a mount namespace.
fn check_with_stand_in_driver(variables: &str) -> Outcome {
    let site = Site::new();
    site.write("config.toml", site.read("config.toml").replace("gpu = []", ""));
    let compile = ["-shared", "-fPIC", "-o", "libcuda.so.1"];
    site.command("cc").args(compile).arg(project("tests/confinement/cuda.c")).run().succeeds();
    fs::create_dir(site.path("dev")).unwrap();
    for gpu in 0..3 {
        let directory = format!("driver/nvidia/gpus/0000:0{}:00.0", gpu + 1);
        fs::create_dir_all(site.path(&directory)).unwrap();
        let facts =
            format!("Model: Tesla T4\nGPU UUID: GPU-{}\nDevice Minor: {}\n", uuid(gpu), 2 - gpu);
        site.write(&format!("{directory}/information"), facts);
        site.write(&format!("dev/nvidia{gpu}"), "");
    }
    site.write("dev/null", "");
    let hide_real_gpus = "for real in class/drm class/kfd bus/pci/devices; do \
                          test ! -d /sys/$real || mount -t tmpfs none /sys/$real; done";
    let script = format!(
        "{hide_real_gpus}; mount --bind driver /proc/driver && mount --bind /dev/null dev/null && mount --rbind dev /dev \
         && LD_LIBRARY_PATH=$PWD {variables} stepctl check --live"
    );
    site.command("unshare").args(["--map-root-user", "--mount", "sh", "-c", &script]).run()
}

#[test]
fn cuda_is_asked_which_gpu_each_task_sees() {
    isolated(|| {
        let outcome = check_with_stand_in_driver("").succeeds();
        let sees = |gpu| format!("CUDA sees {} at 0000:0{}:00.0\n", uuid(gpu), gpu + 1);
        let mapped =
            [format!("ok         task 0: {}", sees(2)), format!("ok         task 2: {}", sees(0))];
        assert_shows(&outcome, &["ok         CUDA sees no GPU", &sees(1), &mapped[0], &mapped[1]]);
        assert_shows(&outcome, &["advisory   can open GPUs 0,2 too"]);
    });
}

#[test]
fn intel_gpus_are_mapped_backwards_only_where_the_runtime_can_show_that() {
    let intel = |site: Site, file| site.with_gpu(&format!("file = '{file}'\nvendor = 'intel'"));
    let site = ["/dev/zero", "/dev/full"].into_iter().fold(Site::new(), intel);
    let maps_backwards =
        |site: &Site| site.stepctl("check --live").run().succeeds().stdout.contains("backwards");
    assert!(maps_backwards(&site));
    assert!(!maps_backwards(&site.set("gres.visible", "'step'")));
}

#[test]
fn an_allocation_without_live_is_not_ignored_in_silence() {
    Site::new().stepctl("check --allocation job.json").run().says(&["read only with --live"]);
}

#[test]
fn a_task_on_the_wrong_gpu_fails_the_check() {
    isolated(|| {
        let wrong =
            format!("CUDA sees {} at 0000:03:00.0, and should see GPU-{}", uuid(2), uuid(0));
        assert_shows(&check_with_stand_in_driver("BACKWARDS=1").exits(1), &[&wrong]);
        let broken = check_with_stand_in_driver("BROKEN=1").exits(1);
        assert_shows(&broken, &["FAILED     CUDA: cuInit returns 999"]);
    });
}

#[test]
fn what_could_not_be_asked_is_not_called_ok() {
    let found = Site::new().with_gpus(1).stepctl("check --live --json").run().json();
    let last = found["live"][1]["findings"].as_array().unwrap().last().unwrap();
    assert_eq!(found["live"][1]["step"], "a step on GPU 0");
    assert_eq!(last["verdict"], "unchecked");
}

#[test]
fn a_step_that_does_not_run_fails_the_check_with_its_message() {
    let site = Site::new().set("confine.cgroup_parent", "'/missing'");
    assert_shows(
        &site.stepctl("check --live").run().exits(1),
        &["it did not run", "steprun: error"],
    );
}

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn each_gpus_confinement_is_proved() {
        let (job, site) = (Job::new(), confined_site(3).set("confine.devices", "'task'"));
        let outcome = job.batch(&site, "stepctl check --live").run().succeeds();
        let mapped = ["task 0: opens GPU 2", "task 0: is denied GPUs 0-1"];
        assert_shows(&outcome, &["cannot leave CPU", "is denied GPUs 0-2", "is denied GPUs 0,2"]);
        assert_shows(&outcome, &mapped);
        job.assert_as_found();
    }

    #[test]
    #[ignore = "needs root"]
    fn a_launcher_that_does_not_confine_is_caught() {
        let (job, site) = (Job::new(), confined_site(2));
        let programs = site.install_programs();
        fs::rename(programs.join("steprun"), programs.join("real")).unwrap();
        site.write("wrapper", "#!/bin/sh\nexec bin/real --confine-devices=none \"$@\"\n");
        let script = "install wrapper bin/steprun && bin/stepctl check --live";
        assert_shows(&job.batch(&site, script).run().exits(1), &["FAILED     can open GPU 1 too"]);
    }
}

mod gpu {
    use super::*;

    #[test]
    #[ignore = "needs an NVIDIA or AMD GPU"]
    fn the_real_runtime_sees_each_tasks_own_gpu() {
        let site = if crate::support::is_root() { Site::confined() } else { Site::new() };
        site.write("config.toml", site.read("config.toml").replace("gpu = []", ""));
        assert_shows(
            &site.stepctl("check --live").run().succeeds(),
            &["a step on GPU", " at 0000"],
        );
    }
}
