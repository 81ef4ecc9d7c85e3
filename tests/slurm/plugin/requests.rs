//! Tests of what `stepctl slurm-hook` tells steprun's SPANK plugin to do, for `srun` options that
//! the tests with a real Slurm do not reach.

use support::{Outcome, Run, Site};

/// Runs `stepctl slurm-hook` as the SPANK plugin would for an `srun` with these options, in a job
/// of one node with two GPUs.
fn in_srun(site: &Site, options: &str) -> Outcome {
    let job = "SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=1 SLURM_CPUS_ON_NODE=4 SLURM_JOB_GPUS=2,3";
    site.write("slurm.conf", "TaskPlugin=task/cgroup");
    site.write("cgroup.conf", "ConstrainDevices=yes");
    let line = format!("{job} SLURM_CONF=slurm.conf stepctl slurm-hook -- srun {options}");
    site.shell(&line).run().succeeds()
}

#[test]
fn each_way_to_ask_for_gpus_counts_but_the_jobs_own_variables_do_not() {
    let site = Site::new().set("gres.inherit", "'require'");
    for (options, goes) in [
        ("jobid=7", false),
        ("jobid=7 gpus=2 gpus-per-task=1 --tres-per-task=cpu=2", false),
        ("jobid=7 --tres-per-task=cpu=2,gres/gpu=1", true),
        ("jobid=7 gres=gres/gpu:1", true),
        ("jobid=7 --gpus-per-socket=1", true),
        ("jobid=7 --ntasks-per-gpu=2", true),
        ("jobid=7 --interactive=set", true),
        ("jobid=7 --external-launcher=set", true),
    ] {
        let last = if goes { "@go\n" } else { "@refuse\n" };
        assert_eq!(
            in_srun(&site, options).stdout.split_inclusive('\n').next_back(),
            Some(last),
            "{options}"
        );
    }
    for only_the_node_can_tell in ["--jobid=8", "jobid=7 gpus=2 --gres=gres/nic:1"] {
        let said = in_srun(&site, only_the_node_can_tell).stdout;
        assert!(said.contains(r#""must_have_no_gpu":true"#) && said.ends_with("@go\n"));
    }
}

#[test]
fn srun_refuses_only_what_no_layout_could_fit() {
    let site = Site::new();
    for (options, binding, goes) in [
        ("--ntasks=2 --gres=gres/gpu:a100:2", "map:0,2", false),
        ("--ntasks=2 --gres=gres/gpu:a:1,gres/gpu:b:2", "map:0,2", true),
        ("--ntasks=2 --gres=gres/gpu:2080ti", "map:0,0", true),
        ("--ntasks=2 --gres=gres/gpu:2080ti", "map:0,2", false),
        ("--ntasks=2 --gpus=99999999999999", "map:0,2", true),
        ("--ntasks=2 --gres=gres/shard:1", "map:0,2", true),
        ("--ntasks=2 --gres=gres/gpu:1 --exclusive=exclusive", "map:0,1", true),
        ("--ntasks=4 --gres=gres/gpu:2 --nodes=2", "per_task:1", true),
        ("--ntasks=4 --gres=gres/gpu:2 --nodes=1", "per_task:1", false),
        ("--gres=none", "closest", false),
        ("--gres=none", "none", true),
        ("jobid=7 ntasks=2", "map:2,3", false),
    ] {
        let said = in_srun(&site, &format!("{options} --tres-bind=gres/gpu:{binding}"));
        assert_eq!(said.stdout.ends_with("@go\n"), goes, "{options} {binding}: {said:?}");
    }
}

#[test]
fn a_list_that_slurm_would_misread_is_spelled_as_it_reads_it() {
    let site = Site::new();
    for (given, spelled) in [
        ("gres/nic:closest+gres/gpu:mask:a*2,0x3,1", "gres/nic:closest+gres/gpu:mask:0xa*2,0x3,1"),
        ("gres/gpu:verbose,map_gpu:010,0", "gres/gpu:verbose,map_gpu:10,0"),
    ] {
        let said = in_srun(&site, &format!("'--tres-bind={given}'")).stdout;
        assert!(said.starts_with(&format!("@option tres-bind={spelled}\n")), "{said}");
    }
}

#[test]
fn a_users_text_cannot_become_a_directive() {
    let said = in_srun(&Site::new(), "'--tres-bind=gres/gpu:x\n@go\n'");
    let directives =
        Vec::from_iter(said.stdout.lines().map(|line| line.split(' ').next().unwrap()));
    assert_eq!(directives, ["@refusal", "@refuse"]);
    assert!(!said.stderr.lines().any(|line| line.starts_with('@')), "{said:?}");
}

#[test]
fn a_users_own_broken_config_is_no_fault_of_the_sites() {
    let said = in_srun(&Site::new().set("gres.inherits", "'all'"), "jobid=7").stdout;
    assert!(said.starts_with("@refusal bad_config ") && said.ends_with("@refuse\n"), "{said}");
}

#[test]
fn a_plugin_of_another_version_is_a_fault_and_stops_no_step() {
    let said = Site::new().stepctl("slurm-hook -- epilog").run().succeeds().stdout;
    assert!(said.starts_with("@fault steprun.so and stepctl do not match"), "{said}");
    assert!(said.ends_with("@go\n"), "{said}");
}

#[test]
fn other_gpus_are_denied_only_where_slurm_hands_gpus_out_and_leaves_them_open() {
    for (slurm_conf, scope, denies) in [
        ("GresTypes=shard,gpu", "'step'", true),
        ("GresTypes=gpu", "'none'", false),
        ("GresTypes=gpu\nTaskPlugin=task/cgroup", "'step'", false),
        ("GresTypes=nic", "'step'", false),
    ] {
        let site = Site::new().set("confine.devices", scope);
        site.write("slurm.conf", slurm_conf);
        site.write("cgroup.conf", "ConstrainDevices=yes");
        let said = site.stepctl("slurm-hook -- srun").env("SLURM_CONF", "slurm.conf").run().stdout;
        assert_eq!(said.contains(r#""deny_other_gpus":true"#), denies, "{slurm_conf}: {said}");
    }
}

#[test]
fn a_node_that_cannot_be_read_is_a_fault_unless_the_filter_is_required() {
    for (required, first, last) in
        [("false", "@fault ", "@go\n"), ("true", "@refusal unconfined ", "@refuse\n")]
    {
        let site = Site::new().with_helper_socket().set("confine.required", required);
        let site = site.with_gpu("file = '/dev/missing-gpu'");
        let mut hook = site.stepctl("slurm-hook -- task 0 1 0");
        let said = hook.env("SLURM_STEPRUN", r#"[{"deny_other_gpus":true}]"#).run().stdout;
        assert!(said.starts_with(first) && said.ends_with(last), "{said}");
        assert!(said.contains("missing-gpu"), "{said}");
    }
}
