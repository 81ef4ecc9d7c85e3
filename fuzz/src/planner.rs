//! The planner, reached from a command line, from a config, and on made-up nodes and jobs.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use clap::FromArgMatches;
use steprun::config::Config;
use steprun::spec::StepSpec;
use steprun_plan::node::{Gpu, Node, NodeIndex, Numa, Vendor};
use steprun_plan::policy::{BadBinding, CpuUnit, DeviceScope, Inherit, Visible};
use steprun_plan::units::{Bytes, CpuSet};
use steprun_plan::{Enforceable, Held, InheritedFlag};

use crate::common::{add, flags};
use crate::dice::Dice;
use crate::invariants::Case;
use crate::support::NODES;

/// Each flag's values. A `#` stands for a number.
const FLAGS: [(&str, &str); 23] = [
    ("ntasks", "# # 1#"),
    ("cpus-per-task", "#"),
    ("gres", "gpu:# gpu:1 gpu:a:# gpu:a:#,gpu:b:# none"),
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

/// Words are split at spaces.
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

pub fn config(input: &[u8]) {
    let mut config = Config::default();
    if config.apply_file("file".as_ref(), &String::from_utf8_lossy(input)).is_err() {
        return;
    }
    let paths = [&config.state_dir, &config.cgroup_parent, &config.helper.0];
    assert!(paths.into_iter().flatten().all(|path| path.is_absolute()));
    let other = if config.gres.inherit == Inherit::All { "none" } else { "all" };
    let refused = config.clone().apply_variables(|_| Some(other.into())).is_err();
    assert_eq!(refused, config.locked_by("gres.inherit").is_some());
    Case { policy: config.policy, ..Case::whole(&NODES[0]) }.try_usual_steps();
}

/// A node, a job and a policy, and then steps that each meet what the earlier ones hold.
pub fn steps_side_by_side(input: &[u8]) {
    let dice = &mut Dice(input);
    let node = node(dice);
    let case = job(dice, &node);
    let mut held = Held::default();
    for _ in 0..6 {
        let mut line: String = (0..dice.below(5))
            .map(|_| flag(dice))
            .map(|(name, value)| format!("--{name}={value} "))
            .collect();
        line +=
            dice.pick(&["", "", "", "--overcommit", "--exact", "--overlap", "--omp", "-O --exact"]);
        if std::env::var_os("FUZZ_SHOW").is_some() {
            let Case { allocation, inherited, policy, .. } = &case;
            let node = serde_json::to_string(&node).unwrap();
            eprintln!("{node}\n{allocation:?}\n{inherited:?}\n{policy:?}\n{held:?}\n{line}\n");
        }
        let Some(plan) = case.check(&flags(&line), &held) else { continue };
        match dice.below(6) {
            4 => add(&mut held.awaited, &plan.hold),
            5 if case.allocation.manager.is_none() => {
                add(&mut held.all, &plan.hold);
                add(&mut held.by_other_users, &plan.hold);
            }
            _ => add(&mut held.all, &plan.hold),
        }
        if dice.0.is_empty() {
            break;
        }
    }
}

fn flag(dice: &mut Dice) -> (&'static str, String) {
    let (name, values) = dice.pick(&FLAGS);
    let pattern = dice.pick(&values.split(' ').collect::<Vec<_>>());
    let fill = |c| if c == '#' { dice.pick(b"1212343568").into() } else { c };
    (name, pattern.chars().map(fill).collect())
}

/// Sockets, NUMA nodes and caches are cut independently, so they need not nest or cover the node.
fn node(dice: &mut Dice) -> Node {
    let (count, widths) = (1 + dice.below(16), dice.pick(&[[1, 1], [2, 2], [4, 4], [2, 1]]));
    let (core_stride, thread_stride) = dice.pick(&[(4, 1), (1, 16), (1, 64)]);
    let core =
        |core: usize| (0..widths[core % 2]).map(move |it| core * core_stride + it * thread_stride);
    let cores: Vec<CpuSet> = (0..count).map(|at| core(at).collect()).collect();
    let [sockets, l3, numa] = [(); 3].map(|()| {
        let parts = cores.chunks(count.div_ceil(1 + dice.below(5)));
        let kept = dice.pick(&[usize::MAX, usize::MAX, usize::MAX, 1, 0]);
        parts.take(kept).map(|part| part.iter().collect()).collect::<Vec<CpuSet>>()
    });
    let nowhere = CpuSet::new();
    let homes: Vec<&CpuSet> = sockets.iter().chain(&numa).chain(&l3).chain([&nowhere]).collect();
    let (gpus, vendor) = (dice.below(9), dice.pick(&Vendor::ALL));
    let gpu = |index: usize| Gpu {
        vendor,
        cpus: dice.pick(&homes).clone(),
        kind: Some(dice.pick(&["a", "a", "b"]).into()),
        order: (vendor == Vendor::Amd).then_some(index ^ 1),
        links: Vec::from_iter((index ^ 2 < gpus).then_some(NodeIndex(index ^ 2))),
        ..Gpu::default()
    };
    let gpus = (0..gpus).map(gpu).collect();
    let numa = numa.into_iter().enumerate().map(|(id, cpus)| Numa { id, cpus }).collect();
    Node { memory: Some(Bytes::mebibytes(64)), cores, sockets, l3, numa, gpus, ..Node::default() }
}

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
