//! Tests of reading a job on kinds of node that the test machine is not: with SMT, device filters,
//! UUIDs and AMD's GPU order.

use steprun_plan::node::{Device, Gpu, Node, NodeIndex, Part, Vendor};

use super::*;

fn gpu(index: u32) -> Gpu {
    Gpu {
        uuid: Some(format!("GPU-{index}abcdef0-1111-2222-3333-444444444444")),
        pci: Some(format!("0000:0{index}:00.0")),
        devices: vec![Device { file: "gpu".into(), major: 195, minor: (index + 2) % 4 }],
        ..Gpu::default()
    }
}

/// Returns a node of 8 cores, where core n has the CPUs n and n+8, and of 4 GPUs whose minor
/// numbers are 2, 3, 0 and 1.
fn node() -> Node {
    Node {
        cores: (0..8).map(|core| [core, core + 8].into_iter().collect()).collect(),
        gpus: (0..4).map(gpu).collect(),
        ..Node::default()
    }
}

/// Finds the job of a process that has this CPU affinity and can open the GPUs `open`. `variables`
/// is its environment, as `NAME=value` with semicolons between.
fn find(node: &Node, affinity: &str, open: &[usize], variables: &str) -> Result<Job> {
    let node = &Machine::from(node.clone());
    let kernel = &Kernel {
        host: "n1".into(),
        cpus: affinity.parse().unwrap(),
        cpus_source: "the affinity",
        gpus: open.iter().copied().map(NodeIndex).collect(),
        gpus_source: "the open devices",
    };
    let pairs = variables.split(';').filter_map(|pair| pair.split_once('='));
    let variables = &Variables::Given(pairs.map(|(a, b)| (a.into(), b.into())).collect());
    Job::find_in(Context { node, kernel, variables }, None, CpuSource::Described)
}

fn slurm(node: &Node, open: &[usize], variables: &str) -> Result<Job> {
    find(node, "0-15", open, &format!("SLURM_JOB_ID=7;SLURM_CPUS_ON_NODE=16;{variables}"))
}

fn gpus(allocation: &Job) -> Vec<usize> {
    allocation.gpus.iter().map(|gpu| gpu.0).collect()
}

fn said(allocation: &Job) -> String {
    allocation.notices.iter().map(|notice| notice.text.as_str()).collect()
}

const ALL: &[usize] = &[0, 1, 2, 3];

#[test]
fn under_a_device_filter_the_open_gpus_are_the_jobs_in_either_numbering() {
    for ids in ["2,3", "0,1"] {
        let variables = format!("SLURM_JOB_GPUS={ids};CUDA_VISIBLE_DEVICES=0,1");
        let job = slurm(&node(), &[2, 3], &variables).unwrap();
        assert_eq!((gpus(&job), said(&job)), (vec![2, 3], String::new()));
    }
}

#[test]
fn tasks_get_slurms_own_numbers_back() {
    let job = slurm(&node(), &[2, 3], "SLURM_JOB_GPUS=0,1;CUDA_VISIBLE_DEVICES=0,1").unwrap();
    assert_eq!(job.slurm.unwrap().gpu_ids, [(NodeIndex(2), 0), (NodeIndex(3), 1)]);
}

#[test]
fn a_filter_that_no_numbering_explains_is_obeyed_only_if_the_manager_counts_within_it() {
    let job = slurm(&node(), &[0, 3], "SLURM_JOB_GPUS=1,3;CUDA_VISIBLE_DEVICES=0,1").unwrap();
    assert_eq!(gpus(&job), [0, 3]);
    assert!(said(&job).contains("gives GPUs 1,3, but this process can open GPUs 0,3"));
}

#[test]
fn a_broken_gpu_does_not_hand_a_job_its_neighbours() {
    let working = &[1, 2, 3];
    let error = slurm(&node(), working, "SLURM_JOB_GPUS=0,1,2;CUDA_VISIBLE_DEVICES=0,1,2");
    assert!(error.unwrap_err().to_string().contains("can open GPUs 1-3"));
    for job in ["SLURM_JOB_ID=1;SLURM_CPUS_ON_NODE=1", "LSB_JOBID=1", "PBS_JOBID=1"] {
        assert!(find(&node(), "0-15", working, job).unwrap().gpus.is_empty(), "{job}");
    }
}

#[test]
fn a_task_of_srun_has_the_gpu_that_it_can_open_whatever_its_variable_says() {
    let variables = "SLURM_STEP_ID=0;SLURM_STEP_GPUS=2;SLURM_GPUS_ON_NODE=2;CUDA_VISIBLE_DEVICES=0";
    let job = slurm(&node(), &[3], variables).unwrap();
    assert_eq!((gpus(&job), said(&job)), (vec![3], String::new()));
}

#[test]
fn a_gpu_that_cannot_be_opened_is_refused_not_dropped() {
    let error = slurm(&node(), &[2], "SLURM_JOB_GPUS=2,3").unwrap_err().to_string();
    assert!(error.contains("SLURM_JOB_GPUS gives GPUs 2-3, but this process can open GPU 2"));
}

#[test]
fn under_a_device_filter_the_users_variable_counts_from_zero() {
    let job = slurm(&node(), &[2, 3], "SLURM_JOB_GPUS=2,3;CUDA_VISIBLE_DEVICES=1").unwrap();
    assert_eq!(gpus(&job), [3]);
}

#[test]
fn a_container_that_shows_only_the_jobs_gpus_has_them_all() {
    let mut node = node();
    node.gpus.truncate(2);
    let job = slurm(&node, &[0, 1], "SLURM_JOB_GPUS=2,3;CUDA_VISIBLE_DEVICES=0,1").unwrap();
    assert_eq!((gpus(&job), said(&job)), (vec![0, 1], String::new()));
}

#[test]
fn amd_numbers_are_read_in_rocms_order_and_only_once() {
    let mut node = node();
    for (index, gpu) in node.gpus.iter_mut().enumerate() {
        gpu.vendor = Vendor::Amd;
        gpu.order = Some(3 - index);
    }
    let copies = "ROCR_VISIBLE_DEVICES=2,3;CUDA_VISIBLE_DEVICES=2,3;GPU_DEVICE_ORDINAL=2,3";
    let job = slurm(&node, ALL, &format!("SLURM_JOB_GPUS=2,3;{copies}")).unwrap();
    assert_eq!(gpus(&job), [0, 1]);
    let narrowed = format!("SLURM_JOB_GPUS=2,3;{copies};ROCR_VISIBLE_DEVICES=3");
    assert_eq!(gpus(&slurm(&node, ALL, &narrowed).unwrap()), [0]);
}

#[test]
fn a_managers_numbers_are_in_pci_order_on_a_node_of_mixed_gpus() {
    let mut node = node();
    node.gpus[3].model = Some("a faster one".into());
    for job in ["SLURM_JOB_ID=1;SLURM_JOB_GPUS=1", "PBS_JOBID=1", "FLUX_JOB_ID=1"] {
        let job = find(&node, "0-15", ALL, &format!("{job};CUDA_VISIBLE_DEVICES=1")).unwrap();
        assert_eq!(gpus(&job), [1]);
    }
}

#[test]
fn uuids_and_their_short_forms_name_gpus() {
    for job in [
        "PBS_JOBID=1;CUDA_VISIBLE_DEVICES=GPU-2abcdef0-1111-2222-3333-444444444444",
        "JOB_ID=1;SGE_JOB_SPOOL_DIR=/s;SGE_HGR_gpu=GPU-2abcdef0",
    ] {
        assert_eq!(gpus(&find(&node(), "0-15", ALL, job).unwrap()), [2], "{job}");
    }
}

#[test]
fn a_login_adopted_into_a_job_has_what_its_filter_leaves() {
    assert_eq!(gpus(&find(&node(), "0-1", &[1], "SLURM_JOB_ID=7").unwrap()), [1]);
    assert!(find(&node(), "0-1", ALL, "SLURM_JOB_ID=7").unwrap().gpus.is_empty());
}

fn slurm_job_with_cpu_count(affinity: &str, count: usize) -> Job {
    let variables = format!("SLURM_JOB_ID=7;SLURM_CPUS_ON_NODE={count}");
    find(&node(), affinity, ALL, &variables).unwrap()
}

#[test]
fn a_count_stands_only_where_the_kernel_gives_no_set() {
    assert_eq!(slurm_job_with_cpu_count("0-15", 4).cpu_count, Some(4));
    assert!(said(&slurm_job_with_cpu_count("0-15", 4)).contains("keeping to 4 of CPUs 0-15"));
    assert_eq!(
        slurm_job_with_cpu_count("0-15", 8).cpu_count,
        Some(8),
        "as many as cores, but nothing is bound"
    );
    assert_eq!(slurm_job_with_cpu_count("0-3,8-11", 8).cpu_count, None);
    assert_eq!(slurm_job_with_cpu_count("0-3,8-11", 4).cpu_count, None, "the site counts cores");
    assert_eq!(slurm_job_with_cpu_count("0-3,8-11", 2).cpu_count, Some(2));
    assert!(
        said(&slurm_job_with_cpu_count("0-1", 4))
            .contains("gives 4 CPUs, but the affinity has only CPUs 0-1")
    );
}

/// Returns the variables of a Grid Engine job that is bound to the CPUs in `list`.
fn with_sge_binding(list: &str) -> String {
    format!("JOB_ID=1;SGE_JOB_SPOOL_DIR=/s;SGE_BINDING={list}")
}

#[test]
fn a_set_is_narrowed_to_the_affinity_and_never_widened() {
    let job = find(&node(), "0-3", ALL, &with_sge_binding("2 3 4 5")).unwrap();
    assert_eq!(job.cpus.to_string(), "2-3");
    assert!(said(&job).contains("SGE_BINDING gives CPUs 2-5, but the affinity has CPUs 0-3"));
    let error = find(&node(), "0-3", ALL, &with_sge_binding("4 5")).unwrap_err().to_string();
    assert!(error.contains("SGE_BINDING gives CPUs 4-5, but the affinity has CPUs 0-3"));
}

fn two_slot_sge_job(variable: &str) -> Result<Job> {
    find(&node(), "0-15", ALL, &format!("JOB_ID=1;SGE_JOB_SPOOL_DIR=/s;NSLOTS=2;{variable}"))
}

#[test]
fn cluster_scheduler_gives_its_binding_as_a_bitmap_and_has_its_own_resource_map() {
    let bound = two_slot_sge_job("SGE_BINDING_CPUSET=0x00000c0c").unwrap();
    assert_eq!((&*bound.cpus.to_string(), bound.cpu_count), ("2-3,10-11", None));
    let unbound = two_slot_sge_job("SGE_BINDING_CPUSET=0x0").unwrap();
    assert_eq!((&*unbound.cpus.to_string(), unbound.cpu_count), ("0-15", Some(2)));
    let error = two_slot_sge_job("SGE_BINDING_CPUSET=0x00000001,,0x0").unwrap_err().to_string();
    assert!(error.contains("SGE_BINDING_CPUSET gives CPU 64"), "{error}");
    assert_eq!(gpus(&two_slot_sge_job("SGE_HGR_NVIDIA_GPUS=1 3").unwrap()), [1, 3]);
}

#[test]
fn a_list_that_agrees_with_the_manager_is_taken_in_silence_on_a_node_of_mixed_gpus() {
    let mut node = node();
    node.gpus[3].model = Some("a faster one".into());
    // With `--gres-flags=allow-task-sharing`, one cgroup device filter covers all the step's tasks,
    // and CUDA_VISIBLE_DEVICES numbers only the GPUs that the filter allows.
    for (gpu, within) in [(2, 0), (3, 1)] {
        let task = format!("SLURM_STEP_ID=0;SLURM_STEP_GPUS={gpu};CUDA_VISIBLE_DEVICES={within}");
        let job = slurm(&node, &[2, 3], &task).unwrap();
        assert_eq!((gpus(&job), said(&job)), (vec![gpu], String::new()));
    }
    let error = slurm(&node, ALL, "SLURM_JOB_GPUS=2,3;CUDA_VISIBLE_DEVICES=3").unwrap_err();
    assert!(error.to_string().contains("does not say which"), "the user's own list");
}

#[test]
fn slurm_counts_whole_cards_before_mig_instances() {
    let mut node = node();
    for gi in 0..2 {
        let instance = &mut node.gpus[gi as usize];
        instance.pci = Some("0000:00:00.0".into());
        instance.part = Some(Part::Mig { gi, ci: 0 });
        instance.uuid = Some(format!("MIG-{gi}abcdef0"));
    }
    for (open, ids, list, expected) in [
        (ALL, "0", "0", &[2][..]),
        (ALL, "1", "1", &[3]),
        (&[2], "0", "0", &[2]),
        (&[3], "1", "0", &[3]),
        (ALL, "3", "MIG-1abcdef0", &[1]),
        (ALL, "1,2", "1,MIG-0abcdef0", &[0, 3]),
        (&[0, 3], "1,2", "0,MIG-0abcdef0", &[0, 3]),
        (ALL, "1", "GPU-3abcdef0", &[3]),
        (ALL, "1,2", "GPU-3abcdef0,MIG-0abcdef0", &[0, 3]),
    ] {
        let job = slurm(&node, open, &format!("SLURM_JOB_GPUS={ids};CUDA_VISIBLE_DEVICES={list}"));
        let job = job.unwrap();
        assert_eq!((&gpus(&job)[..], &*said(&job)), (expected, ""), "{ids} and {list}");
    }
    let with_anothers_card = "SLURM_JOB_GPUS=1,2;CUDA_VISIBLE_DEVICES=GPU-2abcdef0,MIG-0abcdef0";
    for variables in ["SLURM_JOB_GPUS=2", with_anothers_card] {
        let error = slurm(&node, ALL, variables).unwrap_err().to_string();
        assert!(error.contains("a MIG instance, but CUDA_VISIBLE_DEVICES does not say which"));
    }
}

#[test]
fn a_card_that_a_filter_leaves_open_comes_with_all_its_tiles() {
    let mut node = node();
    for (index, gpu) in node.gpus.iter_mut().enumerate() {
        gpu.vendor = Vendor::Intel;
        gpu.part = Some(Part::Tile(index % 2));
        gpu.pci = Some(format!("0000:0{}:00.0", index / 2));
        gpu.devices[0].minor = index as u32 / 2;
    }
    for (card, tiles) in [(0, [0, 1]), (1, [2, 3])] {
        let job = slurm(&node, &tiles, &format!("SLURM_JOB_GPUS={card};ZE_AFFINITY_MASK=0"));
        assert_eq!(gpus(&job.unwrap()), tiles);
    }
}

fn job_with_visible_devices(list: &str) -> Job {
    find(&node(), "0-15", ALL, &format!("CUDA_VISIBLE_DEVICES={list}")).unwrap()
}

#[test]
fn gpus_that_a_bad_entry_takes_away_do_not_go_in_silence() {
    for (list, left) in [
        ("7", "no GPU"),
        ("0-3", "GPU 0"),
        ("1 2", "GPU 1"),
        ("1,1", "no GPU"),
        ("2,GPU-ff", "GPU 2"),
    ] {
        assert!(
            said(&job_with_visible_devices(list)).ends_with(&format!("; using {left}")),
            "{list}"
        );
    }
    for list in ["", "-1", "NoDevFiles", "1,3", "3,1", "0, 2,", "GPU-2abc"] {
        assert_eq!(said(&job_with_visible_devices(list)), "", "{list}");
    }
}

#[test]
fn slurm_gres_is_not_ignored_in_silence() {
    assert!(said(&slurm(&node(), ALL, "SLURM_GRES=none").unwrap()).contains("pass --gres=none"));
}
