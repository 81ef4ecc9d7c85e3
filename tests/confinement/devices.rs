//! Tests of the cgroup device filter that keeps a step from opening other GPUs. The stand-in GPUs
//! are device files with the numbers of harmless devices, such as `/dev/zero` and `/dev/full`,
//! which anyone can open.

use std::fs;

use steprun_sys::bpf::Descendants;
use support::cgroups::{Job, confined_site};
use support::{Outcome, Run, Site};

/// Runs `test` with the kind of device filter that steprun picks on this host. If the host has cgroup v2,
/// runs `test` again with a BPF filter.
fn with_each_filter(gpus: usize, test: impl Fn(&Job, &Site)) {
    let job = Job::new();
    let site = confined_site(gpus);
    test(&job, &site);
    job.assert_as_found();
    if job.find("").is_some() {
        test(&job, &job.on_v2(site));
        job.assert_as_found();
    }
}

#[test]
#[ignore = "needs root"]
fn a_step_opens_its_own_gpu_and_no_other() {
    with_each_filter(3, |job, site| {
        site.write("job.json", r#"{"gpus": [1, 2]}"#);
        let step = "steprun --allocation job.json --gres=gpu:1";
        let script = format!("{step} sh opens gpu0 gpu1 gpu2 /dev/null /dev/urandom");
        job.batch(site, &script).run().prints(&["EPERM open EPERM open open"]);
    });
}

#[test]
#[ignore = "needs root"]
fn a_step_that_asks_for_no_gpu_opens_none() {
    with_each_filter(2, |job, site| {
        let task = r#"sh -c 'echo "[$CUDA_VISIBLE_DEVICES]"; sh opens gpu0 gpu1 /dev/null'"#;
        for flags in ["--gres=gpu:0", "--gres=gpu:0 --gres-inherit=require", "--gres-inherit=none"]
        {
            let script = format!("steprun {flags} {task}");
            job.batch(site, &script).run().prints(&["[]", "EPERM EPERM open"]);
        }
    });
}

fn open_each_gpu(job: &Job, site: &Site, scope: &str) -> Outcome {
    let flags = "-l -O -n3 --gres=gpu:2 --gpu-bind=map_gpu:1,0";
    let step = format!("steprun {flags} --confine-devices={scope} sh opens gpu0 gpu1 gpu2");
    job.batch(site, &step).run()
}

#[test]
#[ignore = "needs root"]
fn the_scope_says_whether_a_task_opens_its_siblings_gpus() {
    with_each_filter(3, |job, site| {
        open_each_gpu(job, site, "task").prints(&[
            "0: EPERM open EPERM",
            "1: open EPERM EPERM",
            "2: EPERM open EPERM",
        ]);
        open_each_gpu(job, site, "step").prints(&[
            "0: open open EPERM",
            "1: open open EPERM",
            "2: open open EPERM",
        ]);
        open_each_gpu(job, site, "none").prints(&[
            "0: open open open",
            "1: open open open",
            "2: open open open",
        ]);
    });
}

fn print_visible_devices(job: &Job, site: &Site, scope: &str) -> Outcome {
    let flags = "--allocation job.json -l -O -n2 --gpu-bind=map_gpu:1,0";
    let task = "printenv CUDA_VISIBLE_DEVICES";
    job.batch(site, &format!("steprun {flags} --confine-devices={scope} {task}")).run()
}

#[test]
#[ignore = "needs root"]
fn visibility_indices_count_within_what_the_task_can_open() {
    with_each_filter(3, |job, site| {
        site.write("job.json", r#"{"gpus": [1, 2]}"#);
        print_visible_devices(job, site, "task").prints(&["0: 0", "1: 0"]);
        print_visible_devices(job, site, "step").prints(&["0: 1", "1: 0"]);
        print_visible_devices(job, site, "none").prints(&["0: 2", "1: 1"]);
    });
}

#[test]
#[ignore = "needs root"]
fn another_name_for_a_denied_device_does_not_help() {
    with_each_filter(2, |job, site| {
        let task =
            "ln gpu1 link; mknod made c 1 7 2>/dev/null; sh opens link /dev/full made; rm link";
        let script = format!("steprun --gres=gpu:1 sh -c '{task}'");
        job.batch(site, &script).run().prints(&["EPERM EPERM other"]);
    });
}

#[test]
#[ignore = "needs root"]
fn a_nested_step_narrows_its_parents_filter() {
    with_each_filter(4, |job, site| {
        for scope in ["step", "task"] {
            let outer = format!("steprun --gres=gpu:2 --confine-devices={scope}");
            let script = format!("{outer} steprun --gres=gpu:1 sh opens gpu0 gpu1 gpu2 gpu3");
            job.batch(site, &script).run().prints(&["open EPERM EPERM EPERM"]);
            let script = format!("{outer} steprun --confine-devices=none sh opens gpu1 gpu2");
            job.batch(site, &script).run().prints(&["open EPERM"]);
        }
    });
}

// The minor numbers of `/dev/full` and `/dev/random`, whose major number is 1.
const FULL: u32 = 7;
const RANDOM: u32 = 8;

/// Shows the danger that steprun must avoid: a BPF device filter that is simply attached beneath a
/// resource manager's filter, such as Slurm's, replaces that filter, and so opens devices that the
/// manager had denied.
#[test]
#[ignore = "needs the guest"]
fn a_filter_attached_carelessly_lifts_the_managers() {
    let job = Job::new();
    let site = confined_site(0);
    job.deny(RANDOM, Descendants::Replace);
    let step = job.v2().join("step");
    std::fs::create_dir(&step).unwrap();
    support::cgroups::attach_filter(&step, FULL, Descendants::Add);
    let script = format!("echo 0 >{}/cgroup.procs; sh opens /dev/random /dev/full", step.display());
    site.shell(&script).run().prints(&["open EPERM"]);
}

#[test]
#[ignore = "needs the guest"]
fn what_the_managers_filter_denies_stays_denied() {
    for descendants in [Descendants::Replace, Descendants::Add] {
        let job = Job::new();
        job.deny(RANDOM, descendants);
        let site = job.on_v2(confined_site(2));
        for scope in ["step", "task"] {
            let step = format!("steprun --gres=gpu:1 --confine-devices={scope}");
            let script = format!("{step} sh opens /dev/random gpu0 gpu1 /dev/urandom");
            job.batch(&site, &script).run().prints(&["EPERM open EPERM open"]);
        }
        job.batch(&site, "sh opens /dev/random gpu1").run().prints(&["EPERM open"]);
        job.assert_as_found();
    }
}

#[test]
#[ignore = "needs the guest"]
fn beneath_a_filter_that_allows_no_other_ours_is_advisory() {
    let job = Job::new();
    job.deny(RANDOM, Descendants::Refused);
    let site = job.on_v2(confined_site(2));
    let step = "steprun --gres=gpu:1 --confine-devices=task sh opens /dev/random gpu1";
    let outcome = job.batch(&site, step).run().prints(&["EPERM open"]);
    outcome.says(&["warning", "allows no other beneath it"]);

    let site = site.set("confine.required", "true");
    job.batch(&site, step).run().is_refused(&["allows no other beneath it"]);
    job.assert_as_found();
}

#[test]
#[ignore = "needs the guest"]
fn a_step_in_another_tree_takes_our_filters_along() {
    let job = Job::new();
    let tree = Job::new();
    job.deny(RANDOM, Descendants::Replace);
    let site = tree.on_v2(confined_site(2));
    for (flags, gpu) in [("--gres=gpu:1", "EPERM"), ("--confine-devices=none", "open")] {
        let script = format!("steprun {flags} sh opens /dev/random gpu1");
        job.batch(&site, &script).run().prints(&[&format!("EPERM {gpu}")]);
    }
    tree.assert_as_found();
}

fn allow_only(job: &Job, rules: &[&str]) {
    fs::write(job.v1("devices").join("devices.deny"), "a").unwrap();
    for rule in rules {
        fs::write(job.v1("devices").join("devices.allow"), rule).unwrap();
    }
}

#[test]
#[ignore = "needs a guest with cgroup v1"]
fn beneath_a_list_of_allowed_devices_the_filter_only_narrows() {
    let job = Job::new();
    let site = confined_site(2);
    allow_only(&job, &["c *:* m", "c 136:* rw", "c 1:3 rw", "c 1:5 rw", "c 1:7 rw"]);
    let step = "steprun --gres=gpu:1 sh opens gpu0 gpu1 /dev/random /dev/null";
    job.batch(&site, step).run().prints(&["open EPERM EPERM open"]);
}

#[test]
#[ignore = "needs a guest with cgroup v1"]
fn a_denial_that_the_kernel_would_ignore_is_refused() {
    let job = Job::new();
    let site = confined_site(2);
    allow_only(&job, &["c 1:* rwm"]);
    let step = "steprun --gres=gpu:1 sh opens gpu1";
    job.batch(&site, step).run().is_refused(&["cannot deny device 1:7", "c 1:* rwm"]);
    job.assert_as_found();
}
