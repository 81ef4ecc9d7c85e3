//! Tests of writing and reading the variables that show GPUs to each vendor's runtime, such as
//! `CUDA_VISIBLE_DEVICES`.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use steprun_discover::machine::inherited::inherited;
use steprun_plan::node::visibility::variables;
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::policy::GpuIds;
use support::{Outcome, Run, Site};

use crate::machine::Machine;

const NVIDIA: &str =
    r#"{"uuid": "GPU-aa"}, {"uuid": "GPU-ab"}, {"uuid": "GPU-b"}, {"uuid": "GPU-c"}"#;
/// AMD GPUs whose order in the KFD driver, by which ROCm counts, is the reverse of their PCI order.
const AMD: &str = r#"{"vendor": "amd", "order": 5}, {"vendor": "amd", "order": 4, "uuid": "GPU-b"},
    {"vendor": "amd", "order": 3}, {"vendor": "amd", "order": 2}"#;
const INTEL: &str = r#"{"vendor": "intel", "pci": "18:00.0", "part": {"tile": 0}},
    {"vendor": "intel", "pci": "18:00.0", "part": {"tile": 1}},
    {"vendor": "intel", "pci": "42:00.0", "part": {"tile": 0}},
    {"vendor": "intel", "pci": "42:00.0", "part": {"tile": 1}}"#;
const MIXED: &str = r#"{}, {"vendor": "amd"}, {}, {"vendor": "intel"}"#;
const ALL: [usize; 4] = [0, 1, 2, 3];

fn node(gpus: &str) -> steprun_discover::machine::Machine {
    steprun_discover::machine::Machine::parse(&format!(r#"{{"cores": ["0"], "gpus": [{gpus}]}}"#))
        .unwrap()
}

fn indices(numbers: &[usize]) -> Vec<NodeIndex> {
    numbers.iter().copied().map(NodeIndex).collect()
}

/// Returns the visibility variables that would be set for a task that is to see the GPUs `visible`,
/// as `NAME=VALUE` words.
fn set(node: &Node, openable: &[usize], visible: &[usize], ids: GpuIds) -> String {
    match variables(node, &indices(openable), &indices(visible), ids) {
        Ok(all) => all
            .into_iter()
            .filter_map(|(name, value)| Some(format!("{name}={}", value?)))
            .collect::<Vec<_>>()
            .join(" "),
        Err(refusal) => refusal.to_string(),
    }
}

fn read(node: &Node, openable: &[usize], words: &str) -> Option<Vec<usize>> {
    let variable = |name: &str| {
        words
            .split(' ')
            .find_map(|word| Some(word.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    };
    let (gpus, _) = inherited(&node.clone().into(), &indices(openable), &variable).unwrap()?;
    Some(gpus.iter().map(|gpu| gpu.0).collect())
}

#[test]
fn indices_count_what_can_be_opened_in_the_vendors_order() {
    for (gpus, openable, visible, expected) in [
        (NVIDIA, &ALL[..], &[3, 1][..], "CUDA_VISIBLE_DEVICES=3,1 CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        (NVIDIA, &[1, 3], &[3], "CUDA_VISIBLE_DEVICES=1 CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        (NVIDIA, &ALL, &[], "CUDA_VISIBLE_DEVICES= CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        (NVIDIA, &[1], &[3], "GPU 3 cannot be opened by this process"),
        (AMD, &ALL, &[0, 2], "ROCR_VISIBLE_DEVICES=3,1 HIP_VISIBLE_DEVICES=0,1"),
        (AMD, &[0, 2], &[0], "ROCR_VISIBLE_DEVICES=1 HIP_VISIBLE_DEVICES=0"),
        (AMD, &ALL, &[], "ROCR_VISIBLE_DEVICES= HIP_VISIBLE_DEVICES="),
        (
            INTEL,
            &ALL,
            &[2],
            "ZE_AFFINITY_MASK=2 ZE_FLAT_DEVICE_HIERARCHY=FLAT ZE_ENABLE_PCI_ID_DEVICE_ORDER=1",
        ),
        (
            INTEL,
            &[3],
            &[3],
            "ZE_AFFINITY_MASK=1 ZE_FLAT_DEVICE_HIERARCHY=FLAT ZE_ENABLE_PCI_ID_DEVICE_ORDER=1",
        ),
        (
            INTEL,
            &ALL,
            &[],
            "ZE_AFFINITY_MASK=10000 ZE_FLAT_DEVICE_HIERARCHY=FLAT ZE_ENABLE_PCI_ID_DEVICE_ORDER=1",
        ),
        (
            MIXED,
            &ALL,
            &[2],
            "CUDA_VISIBLE_DEVICES=1 CUDA_DEVICE_ORDER=PCI_BUS_ID ROCR_VISIBLE_DEVICES= HIP_VISIBLE_DEVICES= ZE_AFFINITY_MASK=10000 ZE_ENABLE_PCI_ID_DEVICE_ORDER=1",
        ),
        (
            INTEL,
            &ALL,
            &[1, 0],
            "ZE_AFFINITY_MASK cannot put GPUs in the order of the tasks\nbind the tasks to GPUs in ascending order, or use --gpu-visible=task",
        ),
        ("", &[], &[], ""),
    ] {
        assert_eq!(set(&node(gpus), openable, visible, GpuIds::Index), expected);
    }
}

fn removed_variables(gpus: &str) -> Vec<&'static str> {
    let all = variables(&node(gpus), &indices(&ALL), &[], GpuIds::Index).unwrap();
    all.into_iter().filter(|(_, value)| value.is_none()).map(|(name, _)| name).collect()
}

#[test]
fn other_vendors_variables_are_removed() {
    assert_eq!(
        removed_variables(NVIDIA),
        ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"]
    );
    assert_eq!(
        removed_variables(AMD),
        ["CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"]
    );
}

#[test]
fn uuids_are_used_where_they_exist_and_refused_elsewhere() {
    assert!(
        set(&node(NVIDIA), &ALL, &[2, 0], GpuIds::Uuid)
            .starts_with("CUDA_VISIBLE_DEVICES=GPU-b,GPU-aa ")
    );
    assert_eq!(
        set(&node(AMD), &ALL, &[1], GpuIds::Uuid),
        "ROCR_VISIBLE_DEVICES=GPU-b HIP_VISIBLE_DEVICES=0"
    );
    assert!(set(&node(AMD), &ALL, &[0], GpuIds::Uuid).starts_with("GPU 0 has no known UUID"));
    assert!(
        set(&node(INTEL), &ALL, &[0], GpuIds::Uuid)
            .starts_with("ZE_AFFINITY_MASK does not take UUIDs")
    );
}

#[test]
fn a_uuid_that_a_runtime_could_read_as_an_index_is_refused() {
    for vendor in ["nvidia", "amd"] {
        let node = node(&format!(r#"{{"vendor": "{vendor}", "uuid": "1a2b3c4d"}}"#));
        assert!(
            set(&node, &[0], &[0], GpuIds::Uuid).starts_with("GPU 0 has the UUID 1a2b3c4d, which"),
            "{vendor}"
        );
        assert!(set(&node, &[0], &[0], GpuIds::Index).contains("_VISIBLE_DEVICES=0 "), "{vendor}");
    }
}

#[test]
fn a_gpu_that_is_not_listed_is_still_counted() {
    let node = steprun_discover::machine::Machine::parse(
        r#"{"cores": ["0"], "gpus": [{"pci": "05:00.0"}], "unlisted": [{"pci": "01:00.0"}]}"#,
    )
    .unwrap();
    assert!(set(&node, &[0], &[0], GpuIds::Index).starts_with("CUDA_VISIBLE_DEVICES=1 "));
    assert_eq!(read(&node, &[0], "CUDA_VISIBLE_DEVICES=0"), Some(vec![]));
}

#[test]
fn inherited_lists_are_read_as_each_runtime_reads_them() {
    for (gpus, words, expected) in [
        (NVIDIA, "ROCR_VISIBLE_DEVICES=0", None),
        (NVIDIA, "CUDA_VISIBLE_DEVICES=3,1", Some(&[1, 3][..])),
        (NVIDIA, "CUDA_VISIBLE_DEVICES=", Some(&[])),
        (NVIDIA, "CUDA_VISIBLE_DEVICES=NoDevFiles", Some(&[])),
        (NVIDIA, "CUDA_VISIBLE_DEVICES=0,2,-1,1", Some(&[0, 2])),
        (NVIDIA, "CUDA_VISIBLE_DEVICES=1gpu2,10000,0", Some(&[1])),
        (NVIDIA, "CUDA_VISIBLE_DEVICES=1,1", Some(&[])),
        (NVIDIA, "CUDA_VISIBLE_DEVICES=GPU-c,GPU-ab,GPU-a,0", Some(&[1, 3])),
        (NVIDIA, "CUDA_VISIBLE_DEVICES=2,+3,-0", Some(&[0, 2, 3])),
        (NVIDIA, "CUDA_VISIBLE_DEVICES=GPU-b,GPU-aa,GPU-b", Some(&[])),
        (AMD, "ROCR_VISIBLE_DEVICES=0x3,gpu-B,00", Some(&[0, 1, 3])),
        (AMD, "ROCR_VISIBLE_DEVICES=GPU-", Some(&[])),
        (AMD, "HIP_VISIBLE_DEVICES=0,0,GPU-b,03,2", Some(&[1, 3])),
        (AMD, "HIP_VISIBLE_DEVICES=", Some(&[])),
        (AMD, "ROCR_VISIBLE_DEVICES=0,GPU-b,0,1", Some(&[1, 3])),
        (AMD, "ROCR_VISIBLE_DEVICES=2,3 HIP_VISIBLE_DEVICES=1", Some(&[0])),
        (
            AMD,
            "ROCR_VISIBLE_DEVICES=2,3 CUDA_VISIBLE_DEVICES=2,3 GPU_DEVICE_ORDINAL=2,3",
            Some(&[0, 1]),
        ),
        (AMD, "CUDA_VISIBLE_DEVICES=0", Some(&[3])),
        (INTEL, "ZE_AFFINITY_MASK=", None),
        (INTEL, "ZE_AFFINITY_MASK=9,1", Some(&[1])),
        (INTEL, "ZE_AFFINITY_MASK=1,0.1 ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE", Some(&[1, 2, 3])),
        (INTEL, "ZE_AFFINITY_MASK=1.0,0x3", Some(&[3])),
        (MIXED, "ZE_AFFINITY_MASK=0.0", Some(&ALL)),
        (MIXED, "ZE_AFFINITY_MASK=0.0 ZE_FLAT_DEVICE_HIERARCHY=FLAT", Some(&[0, 1, 2])),
        (MIXED, "CUDA_VISIBLE_DEVICES=1", Some(&[1, 2, 3])),
    ] {
        assert_eq!(read(&node(gpus), &ALL, words).as_deref(), expected, "{words}");
    }
    assert_eq!(read(&node(NVIDIA), &[2, 3], "CUDA_VISIBLE_DEVICES=1"), Some(vec![3]));
}

/// Returns a function that looks up variables in an environment which holds only `name`.
fn only_variable(name: &str, value: &str) -> impl Fn(&str) -> Option<String> {
    move |wanted| (wanted == name).then(|| value.to_owned())
}

#[test]
fn an_index_among_unlike_gpus_is_refused_unless_the_order_is_stated() {
    let node = node(r#"{"model": "T4"}, {"model": "A100"}"#);
    let variable = only_variable("CUDA_VISIBLE_DEVICES", "0");
    let refusal = inherited(&node, &indices(&[0, 1]), &variable).unwrap_err().to_string();
    assert!(refusal.contains("export CUDA_DEVICE_ORDER=PCI_BUS_ID"), "{refusal}");
    assert_eq!(
        read(&node, &[0, 1], "CUDA_VISIBLE_DEVICES=0 CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        Some(vec![0])
    );
    assert_eq!(read(&node, &[0, 1], "CUDA_VISIBLE_DEVICES=1,0"), Some(vec![0, 1]));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(800)
    })]

    #[test]
    fn what_a_task_is_given_reads_back_as_its_gpus(
        gpus in select(&[NVIDIA, AMD, INTEL, MIXED]),
        openable in subsequence(&ALL, 0..=ALL.len()),
        mut visible in subsequence(&ALL, 0..=ALL.len()).prop_shuffle(),
    ) {
        visible.retain(|gpu| openable.contains(gpu));
        let mut ascending = visible.clone();
        ascending.sort();
        // Level Zero ignores the order of its list.
        if gpus == INTEL {
            visible.sort();
        }
        let node = node(gpus);
        let words = set(&node, &openable, &visible, GpuIds::Index);
        prop_assert_eq!(read(&node, &openable, &words), Some(ascending), "{}", words);
    }
}

fn mig_instance(gi: u32) -> String {
    format!(r#"{{"pci": "04:00.0", "part": {{"mig": {{"gi": {gi}, "ci": 0}}}}}}"#)
}

fn mig_instances_beside_a_card_at(pci: &str) -> steprun_discover::machine::Machine {
    node(&format!(r#"{}, {}, {{"pci": "{pci}"}}"#, mig_instance(1), mig_instance(2)))
}

#[test]
fn beside_mig_instances_an_index_counts_cards_unless_their_order_is_in_doubt() {
    let card_first = mig_instances_beside_a_card_at("03:00.0");
    let card_last = mig_instances_beside_a_card_at("05:00.0");
    for (node, list, expected) in [
        (&card_first, "0", &[2][..]),
        (&card_first, "1", &[0]),
        (&card_first, "2", &[]),
        (&card_last, "0,1", &[0, 2]),
    ] {
        let words = format!("CUDA_VISIBLE_DEVICES={list}");
        assert_eq!(read(node, &[0, 1, 2], &words).as_deref(), Some(expected), "{list}");
    }
    let variable = only_variable("CUDA_VISIBLE_DEVICES", "1");
    let refusal = inherited(&card_last, &indices(&[0, 1, 2]), &variable).unwrap_err().to_string();
    assert!(refusal.contains("MIG mode") && refusal.contains("UUID"), "{refusal}");
}

fn left_by_a_list_with_a_space(name: &str) -> Vec<NodeIndex> {
    let variable = only_variable(name, "0, 1");
    inherited(&node(AMD), &indices(&ALL), &variable).unwrap().unwrap().0
}

#[test]
fn a_space_ends_hips_list_and_not_rocrs() {
    assert_eq!(left_by_a_list_with_a_space("HIP_VISIBLE_DEVICES"), indices(&[3]));
    assert_eq!(left_by_a_list_with_a_space("ROCR_VISIBLE_DEVICES"), indices(&[2, 3]));
}

#[test]
fn intels_integrated_graphics_does_not_take_a_cards_index() {
    let machine = Machine::new(1, 2, 1);
    machine.drm(3, "8086:56a0", "i915", 129, "0");
    machine.drm(4, "8086:56a0", "i915", 130, "0");
    let uevent = "DRIVER=i915\nPCI_ID=8086:A780\nPCI_SLOT_NAME=0000:00:02.0";
    machine.write("sys/class/drm/renderD128/device/uevent", uevent);
    let node =
        steprun_discover::machine::Machine::parse(&machine.recorded().json().to_string()).unwrap();
    let written = set(&node, &[0, 1], &[0], GpuIds::Index);
    assert_eq!(written, "ZE_AFFINITY_MASK=0 ZE_ENABLE_PCI_ID_DEVICE_ORDER=0");
    assert_eq!(read(&node, &[0, 1], &written), Some(vec![0]));
    let strictly_by_bus = "ZE_AFFINITY_MASK=1 ZE_ENABLE_PCI_ID_DEVICE_ORDER=1";
    assert_eq!(read(&node, &[0, 1], strictly_by_bus), Some(vec![0]));
}

fn environment_without_gpus(site: &Site, unlisted: &str, flags: &str) -> Value {
    site.write("node.json", format!(r#"{{"cores": ["0"], "unlisted": [{unlisted}]}}"#));
    let plan = site.steprun(&format!("--topology node.json --json {flags}")).run().json();
    plan["tasks"][0]["env"].clone()
}

#[test]
fn a_node_that_offers_no_gpu_hides_those_that_it_may_have() {
    let site = Site::new();
    assert_eq!(environment_without_gpus(&site, "", ""), json!({}));
    assert_eq!(environment_without_gpus(&site, "{}", ""), json!({"CUDA_VISIBLE_DEVICES": ""}));
    let all = json!({"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": "", "ZE_AFFINITY_MASK": "10000"});
    for flags in ["--gres=none", "--gres=gpu:0", "--gpus=0"] {
        assert_eq!(environment_without_gpus(&site, "", flags), all, "{flags}");
    }
}

fn visible_devices(site: &Site, given: &str, step: &str) -> Outcome {
    site.shell(&format!("{given} steprun {step} printenv CUDA_VISIBLE_DEVICES")).run()
}

#[test]
fn a_task_keeps_the_order_of_an_inherited_list() {
    let site = Site::new().with_gpus(4);
    let list = "CUDA_VISIBLE_DEVICES=2,0";
    assert_eq!(visible_devices(&site, list, "").prints(&["2,0"]).stderr, "");
    visible_devices(&site, list, "--gres=gpu:2 steprun").prints(&["2,0"]);
    visible_devices(&site, list, "-O -n2 --gpu-visible=step").prints(&["2,0", "2,0"]);
    visible_devices(&site, list, "-O -n2 --gpu-visible=step --gpu-bind=map_gpu:0,1")
        .prints(&["0,2", "0,2"]);
    for job in ["SLURM_JOB_ID=1 SLURM_CPUS_ON_NODE=1 SLURM_JOB_GPUS=0,2", "LSB_JOBID=1"] {
        visible_devices(&site, &format!("{job} {list}"), "").prints(&["2,0"]);
    }
}
