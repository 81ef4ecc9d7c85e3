//! The node drawn for a terminal: a box for each NUMA node, with its cores and its GPUs.

mod boxes;
mod gpu_table;
mod marks;

pub use gpu_table::gpu_table;

use crate::allocation::Allocation;
use crate::message::{counted, printable};
use crate::node::{Node, NodeIndex};
use crate::plan::Plan;
use crate::units::CpuSet;
use boxes::{Frame, Line, WIDTH, clipped, width};
use marks::Marks;

/// Smaller caches are not drawn: POWER has one for every core or two.
const LEAST_CORES_IN_A_DRAWN_CACHE: usize = 4;
const MOST_CORES_IN_A_ROW: usize = 16;
/// What is left for a row's cells beside its label and a GPU.
const ROOM_FOR_CELLS: usize = 64;

/// The node alone shows the CPUs' numbers. With a plan, each CPU shows the task that has it.
/// No line is wider than 100 columns.
pub fn draw(node: &Node, step: Option<(&Allocation, &Plan)>) -> String {
    let marks = Marks::new(node, step);
    let mut regions = regions(node);
    let homeless = place_gpus(node, &mut regions);
    let has_caches = regions.iter().any(|region| region.groups.len() > 1);
    let mut frames: Vec<Frame> = regions.iter().map(|region| region.frame(&marks)).collect();
    if !homeless.is_empty() {
        let line = |&gpu: &NodeIndex| Line { gpu: marks.gpu(gpu), ..Line::default() };
        let lines = homeless.iter().map(line).collect();
        frames.push(Frame { title: "near no CPU in particular".into(), lines });
    }
    let mut legend = marks.legend();
    legend.extend(has_caches.then_some("╌ between L3 caches"));
    format!("{}\n{}{}\n", clipped(&summary(node), WIDTH), boxes::grid(&frames), legend.join("   "))
}

fn summary(node: &Node) -> String {
    let mut facts = Vec::new();
    facts.extend((!node.sockets.is_empty()).then(|| counted(node.sockets.len(), "socket")));
    facts.extend([counted(node.cores.len(), "core"), counted(node.cpus().len(), "CPU")]);
    facts.extend(node.memory.map(|memory| format!("{} of memory", memory.rounded())));
    facts.push(match (node.gpus.len(), marks::common_type(node)) {
        (0, _) => "no GPUs".into(),
        (count, Some(kind)) => counted(count, &format!("{kind} GPU")),
        (count, None) => counted(count, "GPU"),
    });
    let name = node.name.as_ref().map(|name| clipped(&printable(name), 32) + ": ");
    name.unwrap_or_default() + &facts.join(", ")
}

struct Region<'a> {
    title: String,
    groups: Vec<Group<'a>>,
}

/// The cores of one L3 cache, and the GPUs drawn beside them.
struct Group<'a> {
    cores: Vec<&'a CpuSet>,
    cpus: CpuSet,
    gpus: Vec<NodeIndex>,
}

/// The NUMA nodes or, where there are none, the sockets.
fn regions(node: &Node) -> Vec<Region<'_>> {
    let mut areas: Vec<(String, &CpuSet)> = Vec::new();
    for numa in &node.numa {
        let socket = node.sockets.iter().position(|socket| numa.cpus.is_subset(socket));
        let socket = socket.filter(|_| node.sockets.len() > 1).map(|it| format!(", socket {it}"));
        areas.push((format!("NUMA {}{}", numa.id, socket.unwrap_or_default()), &numa.cpus));
    }
    if areas.is_empty() {
        areas.extend(
            node.sockets.iter().enumerate().map(|(id, cpus)| (format!("socket {id}"), cpus)),
        );
    }
    let all = node.cpus();
    areas.push((if areas.is_empty() { "cores" } else { "other cores" }.into(), &all));
    let mut left: Vec<&CpuSet> = node.cores.iter().collect();
    let mut regions = Vec::new();
    for (title, cpus) in areas {
        let cores: Vec<_> = left.extract_if(.., |core| core.intersects(cpus)).collect();
        regions.extend((!cores.is_empty()).then(|| Region { title, groups: groups(node, cores) }));
    }
    regions
}

fn groups<'a>(node: &Node, cores: Vec<&'a CpuSet>) -> Vec<Group<'a>> {
    let (mut left, cpus): (_, CpuSet) = (cores.clone(), cores.iter().copied().collect());
    let caches = node.l3.iter().filter(|cache| cache.intersects(&cpus));
    let mut parts: Vec<Vec<_>> =
        caches.map(|cache| left.extract_if(.., |core| core.intersects(cache)).collect()).collect();
    parts.push(left);
    if parts.iter().all(|part| part.len() < LEAST_CORES_IN_A_DRAWN_CACHE) {
        parts = vec![cores];
    }
    let group = |cores: Vec<&'a CpuSet>| Group {
        cpus: cores.iter().copied().collect(),
        cores,
        gpus: Vec::new(),
    };
    parts.into_iter().filter(|part| !part.is_empty()).map(group).collect()
}

/// Puts each GPU beside the first cores that it is near, and returns those with no such place.
fn place_gpus(node: &Node, regions: &mut [Region<'_>]) -> Vec<NodeIndex> {
    let (all, is_alone) = (node.cpus(), regions.len() == 1);
    let mut homeless = Vec::new();
    for index in node.gpu_indices() {
        let near = if node[index].cpus.is_empty() { &all } else { &node[index].cpus };
        let mut groups = regions.iter_mut().flat_map(|region| &mut region.groups);
        match groups.find(|group| group.cpus.intersects(near)) {
            Some(group) if is_alone || *near != all => group.gpus.push(index),
            _ => homeless.push(index),
        }
    }
    homeless
}

impl Region<'_> {
    fn frame(&self, marks: &Marks<'_>) -> Frame {
        let most =
            MOST_CORES_IN_A_ROW.min(ROOM_FOR_CELLS.min(marks.room()) / (marks.cell_width + 1));
        let mut lines: Vec<Line> = Vec::new();
        for group in &self.groups {
            lines.extend((!lines.is_empty()).then(Line::rule));
            let start = lines.len();
            let per_row = group.cores.len().div_ceil(group.cores.len().div_ceil(most));
            for band in group.cores.chunks(per_row) {
                let threads = band.iter().map(|core| core.len()).max().unwrap_or(0);
                // A gap keeps each core's threads together.
                lines.extend((lines.len() > start && threads > 1).then(Line::default));
                lines.extend((0..threads).map(|thread| row(band, thread, marks)));
            }
            lines.resize_with(lines.len().max(start + group.gpus.len()), Line::default);
            lines[start..]
                .iter_mut()
                .zip(&group.gpus)
                .for_each(|(line, &gpu)| line.gpu = marks.gpu(gpu));
        }
        Frame { title: self.title.clone(), lines }
    }
}

/// One thread of each of `cores`.
fn row(cores: &[&CpuSet], thread: usize, marks: &Marks<'_>) -> Line {
    let cpus: Vec<Option<usize>> = cores.iter().map(|core| core.iter().nth(thread)).collect();
    let cell = |cpu: &Option<usize>| {
        let mark = cpu.map(|cpu| marks.cpu(cpu)).unwrap_or_default();
        " ".repeat(marks.cell_width - width(&mark)) + &mark
    };
    let cells = cpus.iter().map(cell).collect::<Vec<_>>().join(" ");
    let label = if marks.shows_tasks() {
        label(&cpus.into_iter().flatten().collect::<Vec<_>>())
    } else {
        String::new()
    };
    Line { label, cells, ..Line::default() }
}

/// `0-7`, or for CPUs that are not consecutive `0,4…28`.
fn label(cpus: &[usize]) -> String {
    match cpus {
        [] => String::new(),
        [only] => only.to_string(),
        [first, .., last] if cpus.windows(2).all(|pair| pair[0] + 1 == pair[1]) => {
            format!("{first}-{last}")
        }
        [first, last] => format!("{first},{last}"),
        [first, second, .., last] => format!("{first},{second}…{last}"),
    }
}
