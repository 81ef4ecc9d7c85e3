//! Random nodes, jobs, policies and command lines.

use fastrand::Rng;
use steprun_plan::InheritedFlag;
use steprun_plan::node::{Gpu, Node, NodeIndex, Numa};
use steprun_plan::policy::{BadBinding, CpuUnit, DeviceScope, Inherit, Visible};
use steprun_plan::units::{Bytes, CpuSet};

use crate::case::Case;

/// `PROPERTY_CASES` asks for a longer run.
pub fn seeds(count: u64) -> impl Iterator<Item = Rng> {
    let count = std::env::var("PROPERTY_CASES").map_or(count, |count| count.parse().unwrap());
    (0..count).map(Rng::with_seed)
}

/// Nested domains over `cores` cores of these widths, in a shuffled numbering with gaps.
pub fn node(rng: &mut Rng, cores: usize, widths: &[usize], gpus: usize) -> Node {
    let mut numbers: Vec<usize> = (0..cores * 5).collect();
    if rng.bool() {
        rng.shuffle(&mut numbers);
    }
    let mut numbers = numbers.into_iter();
    let mut domains: Vec<CpuSet> =
        (0..cores).map(|_| numbers.by_ref().take(*rng.choice(widths).unwrap()).collect()).collect();
    let [cores, l3, numa, sockets] = [1, 3, 2, 2].map(|most| {
        domains = domains.chunks(rng.usize(1..=most)).map(|parts| parts.iter().collect()).collect();
        let mut sorted = domains.clone();
        sorted.sort_by_key(CpuSet::first);
        sorted
    });
    let homes = *rng.choice(&[&l3, &numa, &sockets]).unwrap();
    let gpu = |index: usize| Gpu {
        cpus: rng.choice(homes).filter(|_| rng.u8(..12) > 0).cloned().unwrap_or_default(),
        kind: Some(if rng.u8(..4) > 0 { "a" } else { "b" }.into()),
        links: Vec::from_iter((index ^ 2 < gpus).then_some(NodeIndex(index ^ 2))),
        ..Gpu::default()
    };
    let gpus = (0..gpus).map(gpu).collect();
    let numa = numa.into_iter().enumerate().map(|(id, cpus)| Numa { id, cpus }).collect();
    Node { memory: Some(Bytes::mebibytes(64)), cores, sockets, l3, numa, gpus, ..Node::default() }
}

pub fn case(rng: &mut Rng) -> Case {
    let widths = *rng.choice(&[&[1][..], &[2], &[2], &[4], &[1, 2]]).unwrap();
    let (cores, gpus) = (rng.usize(1..=16), rng.usize(0..=6));
    let mut case = Case::new(node(rng, cores, widths, gpus), &flags(rng));
    let Case { node, allocation, policy, inherited, .. } = &mut case;
    match rng.u8(..12) {
        0 => node.sockets.clear(),
        1 => node.numa.clear(),
        2 => drop(node.numa.pop()),
        3 => node.l3.clear(),
        _ => {}
    }
    if rng.bool() {
        let kept = allocation.cpus.iter().enumerate().filter(|&(at, _)| at == 0 || rng.u8(..4) > 0);
        allocation.cpus = kept.map(|(_, cpu)| cpu).collect();
        allocation.gpus.retain(|_| rng.u8(..4) > 0);
    }
    allocation.cpu_count = (rng.u8(..10) == 0).then(|| rng.usize(1..=allocation.cpus.len()));
    let defaults = values(rng, 14).into_iter();
    *inherited =
        defaults.map(|(flag, value)| InheritedFlag { flag, value, source: "JOB".into() }).collect();

    policy.cpu.unit = if rng.bool() { CpuUnit::Core } else { CpuUnit::Thread };
    policy.cpu.reserve_per_gpu = usize::from(rng.u8(..5) == 0) * rng.usize(1..=2);
    policy.memory.reserve_per_gpu = Bytes::mebibytes(u64::from(rng.u8(..5) == 0) * 8);
    policy.gres.inherit = if rng.u8(..8) == 0 { Inherit::None } else { Inherit::All };
    policy.gres.visible = if rng.u8(..6) == 0 { Visible::Step } else { Visible::Task };
    policy.gres.bad_binding = if rng.u8(..4) == 0 { BadBinding::Warn } else { BadBinding::Error };
    policy.confine.devices =
        *rng.choice(&[DeviceScope::Step, DeviceScope::Task, DeviceScope::None]).unwrap();
    case
}

pub fn flags(rng: &mut Rng) -> String {
    let mut words: Vec<String> =
        values(rng, 4).into_iter().map(|(flag, value)| format!("--{flag}={value}")).collect();
    let switches = ["--overcommit", "--exact", "--overlap", "--omp"];
    words.extend(switches.into_iter().filter(|_| rng.u8(..8) == 0).map(String::from));
    words.join(" ")
}

/// Each flag with a chance of its weight in four times `rarity`. A `#` stands for a small number.
fn values(rng: &mut Rng, rarity: u8) -> Vec<(&'static str, String)> {
    const FLAGS: [(&str, u8, &str); 18] = [
        ("ntasks", 12, "# # # 6 8 12"),
        ("cpus-per-task", 7, "# 1"),
        ("gres", 4, "gpu:# gpu:1 gpu:a:# gpu:a:1,gpu:b:1 none"),
        ("gpus-per-task", 3, "1 1 2 a:1 a:1,b:1"),
        (
            "gpu-bind",
            5,
            "none closest closest single:# per_task:1 map_gpu:0,# map_gpu:#*2 mask_gpu:#,1",
        ),
        (
            "cpu-bind",
            3,
            "none threads cores sockets ldoms rank_ldom map_cpu:# mask_cpu:#,# map_ldom:0",
        ),
        ("distribution", 2, "block:block block:cyclic *:fcyclic block:block:fcyclic cyclic"),
        ("threads-per-core", 2, "1 1 2"),
        ("hint", 1, "nomultithread memory_bound multithread"),
        ("gpus", 1, "#"),
        ("gpus-per-socket", 1, "1"),
        ("ntasks-per-gpu", 1, "#"),
        ("ntasks-per-socket", 1, "#"),
        ("ntasks-per-core", 1, "1 2"),
        ("cpus-per-gpu", 1, "#"),
        ("gres-flags", 1, "enforce-binding allow-task-sharing"),
        ("mem", 3, "#0 0 #"),
        ("mem-bind", 1, "local rank map_mem:0 prefer,mask_mem:#"),
    ];
    let mut values = Vec::new();
    for (flag, weight, choices) in FLAGS {
        if rng.u8(..4 * rarity) < weight {
            let pattern = rng.choice(choices.split(' ').collect::<Vec<_>>()).unwrap();
            values.push((
                flag,
                pattern.chars().map(|c| if c == '#' { rng.char('1'..='4') } else { c }).collect(),
            ));
        }
    }
    values
}
