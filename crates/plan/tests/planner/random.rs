//! Generates, as proptest strategies, random nodes, jobs, policies and command lines.

use std::ops::RangeInclusive;

use proptest::bool::weighted;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use steprun_plan::InheritedFlag;
use steprun_plan::node::{Gpu, Node, NodeIndex, Numa};
use steprun_plan::policy::{BadBinding, CpuUnit, DeviceScope, Inherit, Policy, Visible};
use steprun_plan::units::{Bytes, CpuSet};

use crate::case::Case;

/// The most hardware threads that a random node has: 20 cores of 4 threads.
const MAX_THREADS: usize = 80;

/// Returns proptest's settings for a test of `cases` cases. The seed is fixed, so that every run
/// tries the same cases, and a failure writes no file.
pub fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// A random pattern that says which members of a list to keep. The pattern repeats, so that it
/// serves a list of any length.
#[derive(Clone, Debug)]
pub struct Subset(Vec<bool>);

impl Subset {
    pub fn of<T, C: FromIterator<T>>(&self, all: impl IntoIterator<Item = T>) -> C {
        let marked = all.into_iter().zip(self.0.iter().cycle());
        marked.filter(|&(_, &is_kept)| is_kept).map(|(member, _)| member).collect()
    }
}

/// Generates a subset that keeps each member of a list with the given probability.
pub fn subset(probability: f64) -> impl Strategy<Value = Subset> {
    vec(weighted(probability), 20).prop_map(Subset)
}

pub fn cpu_unit() -> impl Strategy<Value = CpuUnit> {
    select(&[CpuUnit::Core, CpuUnit::Thread][..])
}

/// Generates a node whose caches, NUMA nodes and sockets nest. The numbers of threads in its cores
/// are drawn from one of the lists in `widths`.
pub fn node(
    cores: RangeInclusive<usize>,
    widths: &'static [&'static [usize]],
    gpus: RangeInclusive<usize>,
) -> impl Strategy<Value = Node> {
    let cores = (vec(any::<Index>(), cores), select(widths), cpu_numbers());
    let domain_sizes = (1..=3_usize, 1..=2_usize, 1..=2_usize);
    let gpus = (0..3_usize, vec(gpu_spec(), gpus));
    (cores.prop_map(number_cores), domain_sizes, gpus).prop_map(
        |(cores, (cores_per_cache, caches_per_numa, numa_per_socket), (home_level, gpus))| {
            let l3 = join(&cores, cores_per_cache);
            let numa = join(&l3, caches_per_numa);
            let sockets = join(&numa, numa_per_socket);
            let gpus = place_gpus(&gpus, [&l3, &numa, &sockets][home_level]);
            let numa = numa.into_iter().enumerate().map(|(id, cpus)| Numa { id, cpus }).collect();
            let memory = Some(Bytes::mebibytes(64));
            Node { memory, cores, sockets, l3, numa, gpus, ..Node::default() }.checked().unwrap()
        },
    )
}

/// Generates the numbers to give a node's CPUs: ascending, or scattered with gaps.
fn cpu_numbers() -> impl Strategy<Value = Vec<usize>> {
    // The CPU numbers are scattered by multiplying each by a nonzero number modulo this prime,
    // which never gives two CPUs the same number.
    const PRIME: usize = 101;
    prop_oneof![Just(1), 2..PRIME]
        .prop_map(|stride| (0..MAX_THREADS).map(|cpu| cpu * stride % PRIME).collect())
}

/// Builds one core for each of `choices`. The choice picks the core's number of threads from
/// `widths`, and the threads take their CPU numbers from `numbers` in turn.
fn number_cores((choices, widths, numbers): (Vec<Index>, &[usize], Vec<usize>)) -> Vec<CpuSet> {
    let mut numbers = numbers.into_iter();
    let mut cores = Vec::new();
    for choice in choices {
        cores.push(numbers.by_ref().take(*choice.get(widths)).collect());
    }
    cores
}

/// Joins each run of `count` cores, caches or NUMA nodes into one larger set of CPUs.
fn join(parts: &[CpuSet], count: usize) -> Vec<CpuSet> {
    parts.chunks(count).map(|run| run.iter().collect()).collect()
}

/// What is random about one GPU of a random node.
#[derive(Clone, Debug)]
struct GpuSpec {
    /// Picks the cache, NUMA node or socket that the GPU is beside. `None` leaves that unknown.
    home: Option<Index>,
    kind: &'static str,
}

fn gpu_spec() -> impl Strategy<Value = GpuSpec> {
    let home = proptest::option::weighted(0.92, any::<Index>());
    (home, select(&["a", "a", "a", "b"][..])).prop_map(|(home, kind)| GpuSpec { home, kind })
}

/// Builds a node's GPUs, each beside one of `homes`. GPU 0 is linked to GPU 2, GPU 1 to GPU 3, and
/// so on.
fn place_gpus(specs: &[GpuSpec], homes: &[CpuSet]) -> Vec<Gpu> {
    let mut gpus = Vec::new();
    for (index, spec) in specs.iter().enumerate() {
        let mut gpu = Gpu { kind: Some(spec.kind.into()), ..Gpu::default() };
        if let Some(home) = spec.home {
            gpu.cpus = home.get(homes).clone();
        }
        if index ^ 2 < specs.len() {
            gpu.links.push(NodeIndex(index ^ 2));
        }
        gpus.push(gpu);
    }
    gpus
}

/// Generates a node of any shape, including nodes that do not list all their sockets, NUMA nodes or
/// caches.
fn any_node() -> impl Strategy<Value = Node> {
    let whole = node(1..=16, &[&[1], &[2], &[2], &[4], &[1, 2]], 0..=6);
    (whole, 0..12).prop_map(|(mut node, omission)| {
        match omission {
            8 => node.sockets.clear(),
            9 => node.numa.clear(),
            10 => node.numa.truncate(node.numa.len() - 1),
            11 => node.l3.clear(),
            _ => {}
        }
        node
    })
}

fn policy() -> impl Strategy<Value = Policy> {
    let reserves = (prop_oneof![4 => Just(0), 1 => 1..=2_usize], weighted(0.2));
    let gres = (weighted(0.125), weighted(0.17), weighted(0.25));
    let scope = select(&[DeviceScope::Step, DeviceScope::Task, DeviceScope::None][..]);
    (cpu_unit(), reserves, gres, scope).prop_map(|(unit, reserves, gres, scope)| {
        let (reserved_cpus, reserves_memory) = reserves;
        let (inherits_none, sees_step, only_warns) = gres;
        let mut policy = Policy::default();
        policy.cpu.unit = unit;
        policy.cpu.reserve_per_gpu = reserved_cpus;
        policy.memory.reserve_per_gpu = Bytes::mebibytes(if reserves_memory { 8 } else { 0 });
        policy.gres.inherit = if inherits_none { Inherit::None } else { Inherit::All };
        policy.gres.visible = if sees_step { Visible::Step } else { Visible::Task };
        policy.gres.bad_binding = if only_warns { BadBinding::Warn } else { BadBinding::Error };
        policy.confine.devices = scope;
        policy
    })
}

/// Generates a step with random flags, in a job that has all or part of a random node.
pub fn case() -> impl Strategy<Value = Case> {
    let part_of_node = proptest::option::of((subset(0.75), subset(0.75)));
    let cpu_count = proptest::option::weighted(0.1, any::<Index>());
    (any_node(), flags(), part_of_node, cpu_count, flag_values(0..=2), policy()).prop_map(
        |(node, flags, part_of_node, cpu_count, defaults, policy)| {
            let mut case = Case { policy, ..Case::new(node, &flags) };
            let job = &mut case.allocation;
            if let Some((cpus, gpus)) = part_of_node {
                job.cpus = cpus.of(case.node.cpus().iter());
                job.cpus.extend(case.node.cpus().first());
                job.gpus = gpus.of(case.node.gpu_indices());
            }
            job.cpu_count = cpu_count.map(|count| 1 + count.index(job.cpus.len()));
            for (flag, value) in defaults {
                case.inherited.push(InheritedFlag { flag, value, source: "JOB".into() });
            }
            case
        },
    )
}

/// Generates a step's flags, which need not be valid together.
pub fn flags() -> impl Strategy<Value = String> {
    (flag_values(0..=7), subset(0.125)).prop_map(|(values, switches)| {
        let mut words: Vec<String> =
            switches.of(["--overcommit", "--exact", "--overlap", "--omp"].map(String::from));
        words.extend(values.iter().map(|(flag, value)| format!("--{flag}={value}")));
        words.join(" ")
    })
}

/// Each flag's long name, its relative frequency, and the values that it can get. A `#` in a value
/// stands for a number from 1 to 4.
const FLAGS: [(&str, usize, &str); 18] = [
    ("ntasks", 14, "# # # 6 8 12"),
    ("cpus-per-task", 7, "# 1"),
    ("gres", 4, "gpu:# gpu:1 gpu:a:# gpu:a:1,gpu:b:1 gpu:all none"),
    ("gpus-per-task", 3, "1 1 2 a:1 a:1,b:1"),
    (
        "gpu-bind",
        5,
        "none closest closest single:# per_task:1 map_gpu:0,# map_gpu:#*2 mask_gpu:#,1",
    ),
    ("cpu-bind", 3, "none threads cores sockets ldoms rank_ldom map_cpu:# mask_cpu:#,1 map_ldom:0"),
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

/// Generates up to `count` different flags from [`FLAGS`], each with a value.
fn flag_values(count: RangeInclusive<usize>) -> impl Strategy<Value = Vec<(&'static str, String)>> {
    let mut flags = Vec::new();
    for (flag, frequency, values) in FLAGS {
        flags.extend(std::iter::repeat_n((flag, values), frequency));
    }
    let one_flag =
        (select(flags), any::<Index>(), 1..=4_u8).prop_map(|((flag, values), pick, number)| {
            let values: Vec<&str> = values.split(' ').collect();
            (flag, pick.get(&values).replace('#', &number.to_string()))
        });
    vec(one_flag, count).prop_map(|mut flags| {
        flags.sort_by_key(|&(flag, _)| flag);
        flags.dedup_by_key(|&mut (flag, _)| flag);
        flags
    })
}
