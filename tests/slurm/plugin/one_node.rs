//! Tests of steprun's SPANK plugin under plain `srun` on one node, with `ConstrainDevices` on or
//! off.

use std::process::Command;

use support::managers::Job;
use support::slurm::{SLURM, constrains_devices};
use support::{Outcome, Run, Site};

use super::{assert_no_cgroup_is_left, assert_no_step_is_left, places, shell, task, with_plugin};

/// Runs `srun` with these flags in the job, and returns each task's GPUs.
#[track_caller]
fn gpus(job: &Job, flags: &str) -> String {
    places(job.run(&format!("srun {flags} {}", task())), false)
}

/// Runs `srun` outside any job, so that it makes a job of its own unless `flags` has `--jobid`.
fn lone(flags: &str) -> Outcome {
    let line = format!("runuser -u alice -- srun --chdir=/ {flags} {}", task());
    Command::new("sh").args(["-c", &line]).run()
}

#[track_caller]
fn is_refused(job: &Job, line: &str, phrases: &[&str]) {
    job.run(&format!("{line} echo started")).is_refused(phrases);
    assert_no_step_is_left(job);
}

#[test]
#[ignore = "needs a guest with the plugin"]
fn a_step_inherits_as_the_site_says_and_its_job_may_override_that() {
    with_plugin("");
    let job = SLURM.job("alice", "-n2 -c2 --gres=gpu:v100:1");
    assert_eq!(gpus(&job, ""), "0 / 0");
    assert_eq!(gpus(&job, "--gres-inherit=none"), " / ");

    with_plugin("gres.inherit = 'none'");
    let said = job.run(&format!("srun {}", task())).says(&["--gres=gpu:1 takes the job's"]);
    assert_eq!(places(said, false), " / ");
    assert_eq!(gpus(&job, "--gres=gpu:1"), "0 / 0");
    let overridden = format!("STEPRUN_GRES_INHERIT=all srun --export=NONE {}", task());
    assert_eq!(places(job.run(&overridden), false), "0 / 0");

    with_plugin("gres.inherit = 'require'");
    is_refused(&job, "srun", &["must say which GPUs", "--gres=gpu:1 takes"]);
    assert_eq!(gpus(&job, "-G1"), "0 / 0");

    with_plugin("gres.inherit = 'none'\nlocked = ['gres.inherit']");
    is_refused(&job, "STEPRUN_GRES_INHERIT=all srun", &["/etc/steprun/config.toml locks it"]);
    is_refused(&job, "srun --gres-inherit=all", &["--gres-inherit cannot change"]);
}

#[test]
#[ignore = "needs a guest with the plugin"]
fn a_step_with_no_gpu_can_open_none() {
    with_plugin("");
    let job = SLURM.job("alice", "-n2 -c2 --gres=gpu:v100:1");
    for flags in ["--gres=gpu:0", "--gres=none", "--gres-inherit=none"] {
        let said = job.run(&format!("srun {flags} probe devices")).prints(&["", ""]);
        assert_eq!(said.stderr, "");
    }
    assert_no_step_is_left(&job);
    drop(job);
    assert_no_cgroup_is_left();
}

#[test]
#[ignore = "needs a guest with the plugin"]
fn a_step_opens_only_its_own_gpus_and_its_variables_name_them() {
    with_plugin("");
    let job = SLURM.job("alice", "-n1");
    job.run("srun probe devices").prints(&[""]);
    drop(job);

    let job = SLURM.job("alice", "-n2 -c2 --gres=gpu:a100:2");
    let escape = "sh -c 'echo $(probe devices) $CUDA_VISIBLE_DEVICES $ROCR_VISIBLE_DEVICES'";
    job.run(&format!("srun -n1 --gres=gpu:1 {escape}")).prints(&["2 0 0"]);
    job.run(&format!("srun {escape}")).prints(&["2,3 0,1 0,1"; 2]);
    assert_eq!(gpus(&job, "--gpus-per-task=1"), "2 / 3");
    let nested = job.run(&format!("srun --gpus-per-task=1 steprun -N1 -n1 --overlap {}", task()));
    assert_eq!(nested.stderr, "");
    let mut seen =
        Vec::from_iter(nested.stdout.lines().map(|line| line.split_once('@').unwrap().1));
    seen.sort_unstable();
    assert_eq!(seen, ["2", "3"]);

    let outside = shell("stepctl gpus").stdout;
    assert!(outside.contains("managed") && !outside.contains("free"), "{outside}");
    let inside = job.run("stepctl gpus").succeeds().stdout;
    assert!(inside.contains("2 of 2 GPUs free"), "{inside}");
    drop(job);
    assert_no_cgroup_is_left();
}

#[test]
#[ignore = "needs a guest with the plugin"]
fn a_dead_helper_stops_a_step_only_if_confinement_is_required() {
    let site = Site::new();
    let socket = site.path("dead.sock");
    drop(std::os::unix::net::UnixListener::bind(&socket).unwrap());
    with_plugin(&format!("confine.helper = {socket:?}"));
    let job = SLURM.job("alice", "-n2 -c2 --gres=gpu:a100:2");
    let step = job.run(&format!("srun {}", task()));
    // With `ConstrainDevices`, Slurm's own device filter confines the task, so there is no warning
    // that `steprun-helper` does not answer.
    let warnings = if constrains_devices() { 0 } else { 1 };
    assert_eq!(step.stderr.matches("warning: on guest, the helper at").count(), warnings);
    assert_eq!(places(step, false), "2,3 / 2,3");
    if !constrains_devices() {
        with_plugin(&format!("confine.helper = {socket:?}\nconfine.required = true"));
        job.run("srun echo started").is_refused(&["confine.required is set, and the helper at"]);
    }
}

/// Returns the GPUs from each line of `text` that has the form `CPUS@GPUS`.
fn gpus_in(text: &str) -> Vec<String> {
    Vec::from_iter(text.lines().filter_map(|line| Some(line.split_once('@')?.1.to_owned())))
}

#[test]
#[ignore = "needs a guest with the plugin"]
fn a_job_can_say_what_its_steps_inherit() {
    with_plugin("");
    let site = Site::new();
    let steps = format!("srun {0}; /usr/bin/steprun {0}; srun --gres-inherit=all {0}", task());
    site.write("script", format!("#!/bin/sh\n#SBATCH --gres-inherit=none\n{steps}\n"));
    let as_alice = format!("cd {:?}; runuser -u alice --", site.path(""));
    shell(&format!("{as_alice} sbatch --wait --export=NONE -o out -n1 --gres=gpu:v100:1 script"));
    assert_eq!(gpus_in(&site.read("out")), ["", "", "0"], "{}", site.read("out"));
    let salloc =
        format!("{as_alice} salloc --gres-inherit=none -n1 --gres=gpu:v100:1 srun {}", task());
    assert_eq!(gpus_in(&shell(&salloc).stdout), [""]);
    let misspelt = format!("{as_alice} sbatch --gres-inherit=non script");
    let said =
        Command::new("sh").args(["-c", &misspelt]).run().says(&["takes all, none or require"]);
    assert_ne!(said.status, Some(0));
}

#[test]
#[ignore = "needs a guest with the plugin"]
fn the_jobs_counts_of_gpus_are_not_the_steps_asking() {
    with_plugin("gres.inherit = 'none'");
    let job = SLURM.job("alice", "-n2 -c2 --gpus-per-task=v100:1");
    assert_eq!(gpus(&job, ""), " / ");
    assert_eq!(gpus(&job, "--gpus-per-task=v100:1"), "0 / 1");
    assert_eq!(gpus(&job, "--exact"), "0 / 1");
}

#[test]
#[ignore = "needs a guest with the plugin"]
fn a_lone_srun_has_the_same_rules() {
    with_plugin("gres.inherit = 'require'");
    assert_eq!(places(lone("-n1"), false), "");
    assert_eq!(places(lone("-n1 --gres=gpu:v100:2"), false), "0,1");
    lone("--gres=gpu:2 -n2 --gpu-bind=map_gpu:0,5").is_refused(&["GPU 5 is out of range"]);
    // When `srun` joins a job from outside it, only steprun's SPANK plugin on the compute node
    // knows that the step would get a GPU.
    let job = SLURM.job("alice", "-n1 --gres=gpu:v100:1");
    let joining = format!("--jobid={}", job.id);
    lone(&joining).is_refused(&["must say which GPUs"]);
    with_plugin("gres.inherit = 'none'");
    assert_eq!(places(lone(&joining), false), "");
    assert_eq!(shell("sinfo --noheader --states=drain,down --format=%N").stdout.trim(), "");
}

const MAP: &str = "map_gpu:3,2,1,4,3";
const MASK: &str = "mask_gpu:2,0xFF,0x1c0,0xB0,3";

#[test]
#[ignore = "needs a guest with the plugin"]
fn a_wrong_binding_starts_nothing_wherever_it_comes_from() {
    with_plugin("");
    let job = SLURM.job("alice", "-n4 -c2 --gres=gpu:4");
    assert_eq!(gpus(&job, "-n4 --gres=gpu:4 --gpu-bind=map_gpu:3,2,1,0"), "3 / 2 / 1 / 0");
    let faults = &["entry 4 (task 3): GPU 4 is out of range", "entry 5: there is no task for it"];
    is_refused(&job, &format!("srun -l -n4 --gres=gpu:4 --gpu-bind={MAP}"), faults);
    is_refused(&job, &format!("srun --tres-bind=gres/gpu:{MAP}"), faults);
    is_refused(&job, &format!("SLURM_TRES_BIND=gres/gpu:{MAP} srun"), faults);
    let faults = &["entry 2 (task 1)", "entry 3 (task 2)", "entry 4 (task 3)", "entry 5:"];
    is_refused(&job, &format!("srun -n4 --gres=gpu:4 --gpu-bind={MASK}"), faults);
    let all_four = "srun -n1 --gres=gpu:4 --gpu-bind=map_gpu:0,1,2,3";
    is_refused(&job, all_four, &["to give one task all 4"]);
    is_refused(&job, "srun -n3 --gpu-bind=per_task:2", &["needs 6 GPUs for 3 tasks"]);
    // `srun` runs outside the job here, so only steprun's SPANK plugin on the compute node knows
    // how many GPUs the step has.
    lone(&format!("--jobid={} -n2 --gpu-bind=map_gpu:0,7", job.id)).is_refused(&["GPU 7 is out"]);

    // Without steprun's SPANK plugin, Slurm would read the GPU mask `c` as 0, and would ignore
    // `--gpu-bind` for a step with only one task.
    assert_eq!(gpus(&job, "-n2 --gpu-bind=mask_gpu:c,3"), "2,3 / 0,1");
    assert_eq!(gpus(&job, "-n1 --gpu-bind=map_gpu:2"), "2");
    drop(job);

    let job = SLURM.job("alice", "-n2 -c2 --gres=gpu:v100:2 --gpu-bind=map_gpu:0,5");
    is_refused(&job, "srun", &["GPU 5 is out of range"]);
    assert_eq!(gpus(&job, "-n1"), "0,1");
}

#[test]
#[ignore = "needs a guest with the plugin"]
fn a_list_has_the_numbers_that_this_slurm_reads_it_by() {
    with_plugin("");
    let job = SLURM.job("alice", "-n2 -c2 --gres=gpu:a100:2");
    let (right, wrong) = if constrains_devices() { ("1,0", "3,2") } else { ("3,2", "1,0") };
    assert_eq!(gpus(&job, &format!("--gpu-bind=map_gpu:{right}")), "3 / 2");
    is_refused(&job, &format!("srun --gpu-bind=map_gpu:{wrong}"), &["is out of range"]);
}

#[test]
#[ignore = "needs a guest with the plugin"]
fn a_site_that_only_warns_keeps_slurms_result_and_can_count_in_its_log() {
    with_plugin("gres.bad_binding = 'warn'");
    let job = SLURM.job("alice", "-n4 -c2 --gres=gpu:4");
    let step = job.run(&format!("srun --gpu-bind={MAP} {}", task()));
    assert_eq!(places(step.says(&["GPU 4 is out of range", "entry 5:"]), false), "3 / 2 / 1 / 0");
    let count = format!("grep -c 'would refuse step {}.0' /var/log/slurm/guest.log", job.id);
    shell(&count).prints(&["1"]);
}

/// Runs `srun` with these flags in the job, and returns each task's `CPUS@GPUS`.
fn placed(job: &Job, flags: &str) -> String {
    places(job.run(&format!("srun {flags} {}", task())), true)
}

#[test]
#[ignore = "needs a guest with the plugin"]
fn with_place_each_task_is_beside_its_gpu_unless_the_step_binds_cpus() {
    with_plugin("");
    let job = SLURM.job("alice", "--exclusive --gres=gpu:4");
    let backwards = "-n4 -c4 --gpu-bind=map_gpu:3,2,1,0";
    assert_eq!(placed(&job, backwards), "0-3@3 / 8-11@2 / 4-7@1 / 12-15@0");
    with_plugin("slurm.place = true");
    assert_eq!(placed(&job, backwards), "8-11@3 / 12-15@2 / 0-3@1 / 4-7@0");
    assert_eq!(placed(&job, "-n2 --gpu-bind=map_gpu:2,1"), "8-15@2 / 0-7@1");
    assert_eq!(placed(&job, "-n4 -c4 --gpus-per-task=1"), "0-3@0 / 8-11@2 / 4-7@1 / 12-15@3");
    assert_eq!(
        placed(&job, &format!("{backwards} -m block:block")),
        "0-3@3 / 4-7@2 / 8-11@1 / 12-15@0"
    );
    assert_eq!(placed(&job, "-n2 --gpu-bind=map_gpu:2,1 --cpu-bind=map_cpu:0,9"), "0@2 / 9@1");
    assert_eq!(placed(&job, "-n2 --gpu-bind=map_gpu:2,1 --cpu-bind=none"), "0-15@2 / 0-15@1");

    let step = job.run(&format!("srun {backwards} --cpu-bind=verbose printenv SLURM_CPU_BIND"));
    let step = step.prints(&["verbose,mask_cpu:0xf00,0xf000,0xf,0xf0"; 4]);
    let mut printed = Vec::from_iter(step.stderr.lines());
    printed.sort_unstable();
    assert_eq!(printed.len(), 4, "{step:#?}");
    for (rank, mask) in ["0xf00", "0xf000", "0xf", "0xf0"].into_iter().enumerate() {
        let start = format!("cpu-bind=MASK - guest, task  {rank}  {rank} [");
        assert!(printed[rank].starts_with(&start), "{step:#?}");
        assert!(printed[rank].ends_with(&format!("]: mask {mask} set")), "{step:#?}");
    }
}

fn run_as_alice(site: &Site, line: &str) -> Outcome {
    shell(&format!("cd {:?}; runuser -u alice -- {line}", site.path("")))
}

#[test]
#[ignore = "needs a guest with the plugin"]
fn arrays_terminals_and_several_programs_work() {
    with_plugin("gres.inherit = 'require'\nslurm.place = true");
    let site = Site::new();
    let bind = "-n2 --gres=gpu:v100:2 --gpu-bind=map_gpu:1,0";
    let step = format!("srun {bind} {}", task());
    run_as_alice(
        &site,
        &format!("sbatch --wait --array=1-2 -o %a -n2 --gres=gpu:v100:2 --wrap '{step}'"),
    );
    assert_eq!(places(site.shell("cat 1 2").run(), false), "1 / 1 / 0 / 0");

    let job = SLURM.job("alice", "-n2 -c2 --gres=gpu:v100:2");
    job.run(&format!("echo '0 {0}\\n1 {0}' | sed 's/\\\\n/\\n/' >table", task())).succeeds();
    assert_eq!(places(job.run(&format!("srun {bind} --multi-prog table")), false), "1 / 0");
    let pty = format!("srun --pty -n1 --gres=gpu:v100:2 --gpu-bind=map_gpu:1 {}", task());
    let shown = job.run(&format!("script -qec '{pty}' /dev/null")).succeeds().stdout;
    assert!(shown.trim().ends_with("@1"), "{shown}");
}

#[test]
#[ignore = "needs a guest with the plugin"]
fn check_finds_the_plugin() {
    with_plugin("");
    assert!(
        shell("stepctl check").stdout.contains("installed    slurm: /etc/slurm/plugstack.conf")
    );
}

#[test]
#[ignore = "needs a guest with the plugin"]
fn in_a_job_a_socket_is_what_slurm_conf_says() {
    let site = Site::new();
    // Make the node look like one socket with an L3 cache for every four CPUs and a NUMA node for
    // every eight.
    let caches = "for cpu in $(seq 0 15); do
        echo $((cpu / 4 * 4))-$((cpu / 4 * 4 + 3)) >list$cpu
        mount --bind list$cpu /sys/devices/system/cpu/cpu$cpu/cache/index3/shared_cpu_list
        echo 0-15 >all
        for file in /sys/devices/system/cpu/cpu$cpu/topology/{package_cpus,core_siblings}_list; do
            mount --bind all $file; done; done";
    let step = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURMD_NODENAME=n2 SLURM_CPUS_ON_NODE=16 SLURM_CONF=$file \
        steprun -n1 --cpu-bind=sockets grep Cpus_allowed_list /proc/self/status";
    let cases = [
        ("", "0-15"),
        ("SlurmdParameters=numa_node_as_socket", "0-7"),
        ("SlurmdParameters=config_overrides,L3cache_as_socket", "0-3"),
        ("NodeName=n[1-2] Parameters=l3cache_as_socket", "0-3"),
        ("NodeName=n1 Parameters=l3cache_as_socket\nNodeName=n2", "0-15"),
    ];
    for (number, (text, _)) in cases.iter().enumerate() {
        site.write(&format!("{number}.conf"), text);
    }
    let script = format!("{caches}\nfor file in ?.conf; do {step}; done");
    let said = site.command("unshare").args(["--mount", "bash", "-ec", &script]).run().succeeds();
    let cpus = Vec::from_iter(said.stdout.lines().filter_map(|line| line.split('\t').nth(1)));
    assert_eq!(cpus, cases.map(|(_, cpus)| cpus));
}
