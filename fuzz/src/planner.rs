//! Fuzzes the planner from a command line, from a config file, and with made-up nodes and jobs.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use clap::FromArgMatches;
use steprun::config::Config;
use steprun::spec::StepSpec;
use steprun_plan::invariants::add_hold;
use steprun_plan::node::{Gpu, Node, NodeIndex, Numa, Vendor};
use steprun_plan::policy::{BadBinding, CpuUnit, DeviceScope, Inherit, Visible};
use steprun_plan::units::{Bytes, CpuSet};
use steprun_plan::{Enforceable, Held, InheritedFlag};

use crate::dice::Dice;
use crate::invariants::Case;
use crate::support::{NODES, placement_flags};

/// Each flag's long name and the values that the fuzzer can give it. A `#` in a value stands for a
/// digit.
const FLAGS: [(&str, &str); 23] = [
    ("ntasks", "# # 1#"),
    ("cpus-per-task", "#"),
    ("gres", "gpu:# gpu:1 gpu:a:# gpu:a:#,gpu:b:# gpu:all gpu:a:all none"),
    ("gpus-per-task", "1 # a:1 a:1,b:1"),
    ("gpu-bind", "none closest single:# per_task:# map_gpu:0,# map_gpu:#*#,0 mask_gpu:#,#"),
    (
        "cpu-bind",
        "none threads cores sockets ldoms rank_ldom map_cpu:#,# mask_cpu:##,# map_ldom:0,# mask_ldom:#",
    ),
    (
        "distribution",
        "block:block block:cyclic *:fcyclic block:block:fcyclic *:cyclic:cyclic cyclic",
    ),
    ("threads-per-core", "1 2 #"),
    ("hint", "nomultithread memory_bound multithread"),
    ("gpus", "# a:#"),
    ("gpus-per-socket", "1 #"),
    ("ntasks-per-node", "#"),
    ("ntasks-per-gpu", "#"),
    ("ntasks-per-socket", "#"),
    ("ntasks-per-core", "1 #"),
    ("cpus-per-gpu", "#"),
    ("gres-flags", "enforce-binding allow-task-sharing"),
    ("mem", "#0 0 #"),
    ("mem-per-cpu", "# 0"),
    ("mem-per-gpu", "#0"),
    ("mem-bind", "local rank map_mem:0,# prefer,mask_mem:#"),
    ("ntasks", "2"),
    ("cpus-per-task", "1"),
];

/// Parses the input as steprun's command line, split into words at spaces, and plans the step.
pub fn command_line(input: &[u8]) {
    let words = [&b"steprun"[..]].into_iter().chain(input.split(|&byte| byte == b' '));
    let words: Vec<OsString> = words.map(|word| OsString::from_vec(word.into())).collect();
    let Ok(matches) = steprun::cli::steprun::parse(&words) else { return };
    let spec = StepSpec::from_arg_matches(&matches).unwrap();
    assert!(words.ends_with(&spec.command), "the command was changed: {:?}", spec.command);
    let mut config = Config::default();
    config.apply_flags(&spec.policy).unwrap();
    Case { policy: config.policy, ..Case::whole(&NODES[0]) }
        .check(&spec.placement, &Held::default());
}

/// Parses the input as a config file, and plans ordinary steps under that config.
pub fn config(input: &[u8]) {
    let mut config = Config::default();
    if config.apply_file("file".as_ref(), &String::from_utf8_lossy(input)).is_err() {
        return;
    }
    let paths = [&config.state_dir, &config.cgroup_parent, &config.helper.0];
    assert!(paths.into_iter().flatten().all(|path| path.is_absolute()));
    let other = if config.gres.inherit == Inherit::All { "none" } else { "all" };
    let variable = |name: &str| (name == "STEPRUN_GRES_INHERIT").then(|| other.into());
    let refused = config.clone().apply_variables(variable).is_err();
    assert_eq!(refused, config.locked_by("gres.inherit").is_some());
    Case { policy: config.policy, ..Case::whole(&NODES[0]) }.try_usual_steps();
}

/// Builds a node, a job and a policy from the input, and then plans up to six steps, each beside
/// what the earlier steps hold.
pub fn steps_side_by_side(input: &[u8]) {
    let dice = &mut Dice(input);
    let node = node(dice);
    let case = job(dice, &node);
    let mut held = Held::default();
    for _ in 0..6 {
        let mut line = String::new();
        for _ in 0..dice.below(5) {
            let (name, value) = flag(dice);
            line += &format!("--{name}={value} ");
        }
        line +=
            dice.pick(&["", "", "", "--overcommit", "--exact", "--overlap", "--omp", "-O --exact"]);
        if std::env::var_os("FUZZ_SHOW").is_some() {
            let Case { allocation, inherited, policy, .. } = &case;
            let node = serde_json::to_string(&node).unwrap();
            eprintln!("{node}\n{allocation:?}\n{inherited:?}\n{policy:?}\n{held:?}\n{line}\n");
        }
        let Some(plan) = case.check(&placement_flags(&line), &held) else { continue };
        match dice.below(6) {
            4 => add_hold(&mut held.awaited, &plan.hold),
            5 if case.allocation.manager.is_none() => {
                add_hold(&mut held.all, &plan.hold);
                add_hold(&mut held.by_other_users, &plan.hold);
            }
            _ => add_hold(&mut held.all, &plan.hold),
        }
        if dice.0.is_empty() {
            break;
        }
    }
}

fn flag(dice: &mut Dice) -> (&'static str, String) {
    let (name, values) = dice.pick(&FLAGS);
    let pattern = dice.pick(&values.split(' ').collect::<Vec<_>>());
    let mut value = String::new();
    for character in pattern.chars() {
        value.push(if character == '#' { dice.pick(b"1212343568").into() } else { character });
    }
    (name, value)
}

/// Builds a node. Its sockets, NUMA nodes and caches are cut independently of each other, so they
/// need not nest, or cover every core.
fn node(dice: &mut Dice) -> Node {
    let count = 1 + dice.below(16);
    let widths = dice.pick(&[[1, 1], [2, 2], [4, 4], [2, 1]]);
    let (core_stride, thread_stride) = dice.pick(&[(4, 1), (1, 16), (1, 64)]);
    let mut cores: Vec<CpuSet> = Vec::new();
    for core in 0..count {
        let threads = 0..widths[core % 2];
        cores.push(threads.map(|thread| core * core_stride + thread * thread_stride).collect());
    }
    let sockets = group_cores(dice, &cores);
    let l3 = group_cores(dice, &cores);
    let numa = group_cores(dice, &cores);

    let unknown = CpuSet::new();
    let homes: Vec<&CpuSet> = sockets.iter().chain(&numa).chain(&l3).chain([&unknown]).collect();
    let gpu_count = dice.below(9);
    let vendor = dice.pick(&Vendor::ALL);
    let mut gpus = Vec::new();
    for index in 0..gpu_count {
        let cpus = dice.pick(&homes).clone();
        let kind = Some(dice.pick(&["a", "a", "b"]).into());
        let mut gpu = Gpu { vendor, cpus, kind, ..Gpu::default() };
        if vendor == Vendor::Amd {
            gpu.order = Some(index ^ 1);
        }
        if index ^ 2 < gpu_count {
            gpu.links.push(NodeIndex(index ^ 2));
        }
        gpus.push(gpu);
    }
    let numa = numa.into_iter().enumerate().map(|(id, cpus)| Numa { id, cpus }).collect();
    Node { memory: Some(Bytes::mebibytes(64)), cores, sockets, l3, numa, gpus, ..Node::default() }
}

/// Groups cores into up to five sockets, NUMA nodes or caches. Sometimes only the first group is
/// kept, or none.
fn group_cores(dice: &mut Dice, cores: &[CpuSet]) -> Vec<CpuSet> {
    let groups = cores.chunks(cores.len().div_ceil(1 + dice.below(5)));
    let kept = dice.pick(&[usize::MAX, usize::MAX, usize::MAX, 1, 0]);
    groups.take(kept).map(|group| group.iter().collect()).collect()
}

/// Builds a job on `node`, with its allocation, its defaults for flags, and the site's policy.
fn job<'a>(dice: &mut Dice, node: &'a Node) -> Case<'a> {
    let mut case = Case::whole(node);
    let Case { allocation, inherited, policy, enforceable, .. } = &mut case;
    if dice.one_in(2) {
        allocation.cpus = dice.some(node.cpus().iter());
        allocation.cpus.insert(0);
        allocation.gpus = dice.some(node.gpu_indices());
    }
    match dice.below(8) {
        4 => allocation.manager = None,
        5 => allocation.cpu_count = Some(1 + dice.below(allocation.cpus.len())),
        6 => allocation.parent_step = Some("0".into()),
        7 => allocation.memory = Some(Bytes::mebibytes(32)),
        _ => {}
    }
    for _ in 0..dice.below(3) {
        let (flag, value) = flag(dice);
        inherited.push(InheritedFlag { flag, value, source: "JOB".into() });
    }
    policy.cpu.unit = dice.pick(&[CpuUnit::Core, CpuUnit::Thread]);
    policy.confine.devices = dice.pick(&[DeviceScope::Step, DeviceScope::Task, DeviceScope::None]);
    for _ in 0..dice.below(4) {
        match dice.below(9) {
            0 => policy.cpu.reserve_per_gpu = 1 + dice.below(3),
            1 => policy.cpu.threads_per_core = Some(1),
            2 => policy.memory.reserve_per_gpu = Bytes::mebibytes(8),
            3 => policy.memory.per_cpu = Some(Bytes::mebibytes(3)),
            4 => policy.memory.per_gpu = Some(Bytes::mebibytes(20)),
            5 => policy.gres.inherit = dice.pick(&[Inherit::None, Inherit::Require]),
            6 => policy.gres.visible = Visible::Step,
            7 => policy.gres.bad_binding = BadBinding::Warn,
            _ => *enforceable = Enforceable::nothing("no right"),
        }
    }
    case
}
