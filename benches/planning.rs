//! Measures how long planning a step takes on a node of 4,096 CPUs and 64 GPUs:
//! `cargo bench --bench planning`.
//!
//! The benchmark fails if planning 4,096 tasks takes over 50 ms, or over fifteen times as long as
//! planning a tenth as many.

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use steprun::spec::PlacementFlags;
use steprun_plan::node::{Gpu, Node, Numa};
use steprun_plan::policy::Policy;
use steprun_plan::units::CpuSet;
use steprun_plan::{Allocation, Enforceable, Held, Inputs, plan};

const CPUS: usize = 4_096;
const GPUS: usize = 64;
const LONGEST: Duration = Duration::from_millis(50);
const STEEPEST: f64 = 15.0;

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    flags: PlacementFlags,
}

fn main() -> ExitCode {
    let node = node();
    let backwards: Vec<String> = (0..GPUS).rev().map(|gpu| gpu.to_string()).collect();
    let mut met = true;
    println!("{:<44}{:>12}{:>13}{:>7}", "flags", "409 tasks", "4,096 tasks", "ratio");
    for flags in [
        "--gres=none",
        "--gres=gpu:64",
        "--gpu-bind=closest",
        "--gpu-bind=single:64",
        &format!("--gpu-bind=map_gpu:{}", backwards.join(",")),
        "--gpu-bind=single:64 -m block:cyclic",
        "--gpu-bind=closest --cpu-bind=rank_ldom",
        "--cpu-bind=none --mem-bind=local",
    ] {
        let [few, many] =
            [CPUS / 10, CPUS].map(|tasks| median_time(&node, &format!("-n{tasks} {flags}")));
        let ratio = many.as_secs_f64() / few.as_secs_f64();
        println!("{flags:<44.42}{few:>12.1?}{many:>13.1?}{ratio:>7.1}");
        met &= many < LONGEST && ratio <= STEEPEST;
    }
    if met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Divides the node's cores into `count` equal groups, and returns the CPUs of each group.
fn split(count: usize) -> Vec<CpuSet> {
    let cores = CPUS / 2 / count;
    (0..count)
        .map(|index| {
            (index * cores..(index + 1) * cores).flat_map(|core| [core, core + CPUS / 2]).collect()
        })
        .collect()
}

/// Returns a node of 8 sockets, 32 NUMA nodes and 256 L3 caches, whose cores have 2 threads. Two
/// GPUs are near each NUMA node, and the GPUs are numbered in the opposite order to the NUMA nodes.
fn node() -> Node {
    let numa = split(GPUS / 2);
    Node {
        cores: split(CPUS / 2),
        sockets: split(8),
        l3: split(256),
        gpus: (0..GPUS)
            .map(|index: usize| Gpu {
                cpus: numa[(GPUS - 1 - index) / 2].clone(),
                ..Gpu::default()
            })
            .collect(),
        numa: numa.into_iter().enumerate().map(|(id, cpus)| Numa { id, cpus }).collect(),
        ..Node::default()
    }
}

fn median_time(node: &Node, flags: &str) -> Duration {
    let line = CommandLine::parse_from(["steprun"].into_iter().chain(flags.split(' ')));
    let gpus: Vec<_> = node.gpu_indices().collect();
    let inputs = Inputs {
        node,
        allocation: &Allocation {
            cpus: node.cpus(),
            openable_gpus: gpus.clone(),
            gpus,
            ..Allocation::default()
        },
        policy: &Policy::default(),
        request: &line.flags.request(&[]).unwrap(),
        enforceable: &Enforceable::nothing("this is a benchmark"),
    };
    let mut times = [(); 21].map(|()| {
        let start = cpu_time();
        black_box(plan(inputs, &Held::default()).unwrap());
        cpu_time() - start
    });
    times.sort_unstable();
    times[times.len() / 2]
}

/// Returns this process's CPU time. Planning never waits, so its CPU time equals its wall time on
/// an idle machine, whatever else runs on this one.
fn cpu_time() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
    Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64)
}
