//! The node drawn for a terminal: a box for each NUMA node, with its cores and its GPUs.

mod boxes;
mod gpu_table;
mod marks;

use steprun_discover::machine::Places;
use steprun_plan::message::{counted, printable};
use steprun_plan::node::{Nic, Node, NodeIndex, Numa, named_gpus};
use steprun_plan::units::CpuSet;
use steprun_plan::{Allocation, Plan};

use self::boxes::{Frame, Line, WIDTH, clipped, width};
pub use self::gpu_table::gpu_table;
use self::marks::Marks;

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
    let lines = network_lines(node);
    frames.extend((!lines.is_empty()).then(|| Frame { title: "network cards".into(), lines }));
    let mut legend = marks.legend();
    legend.extend(has_caches.then_some("╌ between L3 caches"));
    format!("{}\n{}{}\n", clipped(&summary(node), WIDTH), boxes::grid(&frames), legend.join("   "))
}

/// Each set of cards, and the GPUs that it is nearest to.
fn network_lines(node: &Node) -> Vec<Line> {
    let mut sets: Vec<(Vec<&Nic>, Vec<NodeIndex>)> = Vec::new();
    for gpu in node.gpu_indices().filter(|_| !node.nics.is_empty()) {
        let nics = node.nics_near(gpu);
        match sets.iter_mut().find(|(known, _)| *known == nics) {
            Some((_, gpus)) => gpus.push(gpu),
            None => sets.push((nics, vec![gpu])),
        }
    }
    let is_spare = |nic: &&Nic| !sets.iter().any(|(nics, _)| nics.contains(nic));
    let spare = Vec::from_iter(node.nics.iter().filter(is_spare));
    sets.extend((!spare.is_empty()).then(|| (spare, Vec::new())));
    let line = |(nics, gpus): (Vec<&Nic>, Vec<NodeIndex>)| {
        let names = Vec::from_iter(nics.iter().map(|nic| &*nic.name)).join(" ");
        let text = format!("{}: {}", clipped(&named_gpus(&gpus), 14), clipped(&names, 28));
        Line { gpu: text, ..Line::default() }
    };
    sets.into_iter().map(line).collect()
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
fn regions<'a>(node: &'a Node) -> Vec<Region<'a>> {
    let (sockets, caches) = (Places::of(&node.sockets), Places::of(&node.l3));
    let numa = Places::of(node.numa.iter().map(|numa| &numa.cpus));
    let areas = if node.numa.is_empty() { &sockets } else { &numa };
    let title = |area: Option<usize>| match area {
        None if node.numa.is_empty() && node.sockets.is_empty() => "cores".into(),
        None => "other cores".into(),
        Some(socket) if node.numa.is_empty() => format!("socket {socket}"),
        Some(area) => {
            let Numa { id, cpus } = &node.numa[area];
            let is_telling =
                |&it: &usize| node.sockets.len() > 1 && cpus.is_subset(&node.sockets[it]);
            let socket = sockets.first_of(cpus).filter(is_telling);
            format!("NUMA {id}{}", socket.map(|it| format!(", socket {it}")).unwrap_or_default())
        }
    };
    let region = |cores: Vec<&'a CpuSet>| Region {
        title: title(areas.first_of(cores[0])),
        groups: groups(cores, &caches),
    };
    parted(node.cores.iter().collect(), areas).into_iter().map(region).collect()
}

/// `cores` by their place, with those that have none last.
fn parted<'a>(mut cores: Vec<&'a CpuSet>, places: &Places) -> Vec<Vec<&'a CpuSet>> {
    let place = |core: &CpuSet| places.first_of(core).unwrap_or(usize::MAX);
    cores.sort_by_cached_key(|core| place(core));
    cores.chunk_by(|a, b| place(a) == place(b)).map(<[_]>::to_vec).collect()
}

fn groups<'a>(cores: Vec<&'a CpuSet>, caches: &Places) -> Vec<Group<'a>> {
    let mut parts = parted(cores.clone(), caches);
    if parts.iter().all(|part| part.len() < LEAST_CORES_IN_A_DRAWN_CACHE) {
        parts = vec![cores];
    }
    let group = |cores: Vec<&'a CpuSet>| Group {
        cpus: cores.iter().copied().collect(),
        cores,
        gpus: Vec::new(),
    };
    parts.into_iter().map(group).collect()
}

/// Puts each GPU beside the first core that it is near, and returns those with no such place.
fn place_gpus(node: &Node, regions: &mut [Region<'_>]) -> Vec<NodeIndex> {
    let (all, is_alone) = (node.cpus(), regions.len() == 1);
    let mut groups: Vec<_> = regions.iter_mut().flat_map(|region| &mut region.groups).collect();
    let places = Places::of(groups.iter().map(|group| &group.cpus));
    let mut homeless = Vec::new();
    for index in node.gpu_indices() {
        let near = if node[index].cpus.is_empty() { &all } else { &node[index].cpus };
        match places.first_of(near) {
            Some(group) if is_alone || *near != all => groups[group].gpus.push(index),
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
