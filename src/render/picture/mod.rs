//! The node drawn for a terminal: a box for each NUMA node, with its cores and its GPUs.

mod boxes;
mod gpu_table;
mod marks;
mod regions;

use steprun_plan::message::{counted, printable};
use steprun_plan::node::{Nic, Node, NodeIndex, named_gpus};
use steprun_plan::units::CpuSet;
use steprun_plan::{Allocation, Plan};

use self::boxes::{BoxLine, TitledBox, clipped, even_row_length};
pub use self::gpu_table::gpu_table;
use self::marks::Marks;
use self::regions::Region;
use super::table::terminal_width;

/// The width of the node's picture, in characters, in a pipe, in a file and on a wide terminal.
const MAX_WIDTH: usize = 100;
/// The width of the node's picture on the narrowest terminals. A narrower picture could not show a
/// GPU's tasks.
const MIN_WIDTH: usize = 72;

const MAX_CORES_IN_A_ROW: usize = 16;
/// The most characters that one row of CPUs may take in the node's picture.
const MAX_ROW_WIDTH: usize = 64;
/// The width, in characters, that a line of the node's picture needs besides its row of CPUs: for a
/// box's borders, the gaps, and the longest label of CPU numbers.
const WIDTH_AROUND_MARKS: usize = 27;

/// Draws the node. Without `step`, each CPU shows its own number. With a step's allocation and
/// plan, each CPU and GPU shows the task that has it.
pub fn draw(node: &Node, step: Option<(&Allocation, &Plan)>) -> String {
    let width = screen_width();
    let marks = match step {
        Some((allocation, plan)) => Marks::of_plan(node, allocation, plan),
        None => Marks::of_node(node),
    };
    let mut regions = regions::of(node);
    let unplaced_gpus = regions::place_gpus(node, &mut regions);

    let painter = RegionPainter::new(&marks, width);
    let mut all_boxes: Vec<TitledBox> =
        regions.iter().map(|region| painter.paint(region)).collect();
    if !unplaced_gpus.is_empty() {
        let lines = unplaced_gpus.iter().map(|&gpu| BoxLine::with_gpu_text(marks.gpu(gpu).into()));
        let title = "near no CPU in particular".into();
        all_boxes.push(TitledBox { title, lines: lines.collect() });
    }
    if !node.nics.is_empty() {
        all_boxes.push(TitledBox { title: "network cards".into(), lines: network_lines(node) });
    }

    let mut legend = marks.legend.clone();
    if regions.iter().any(|region| region.caches.len() > 1) {
        legend.push("╌ between L3 caches".into());
    }
    let summary = clipped(&summary(node), width);
    format!("{summary}\n{}{}\n", boxes::grid(&all_boxes, width), legend_lines(&legend, width))
}

/// The most characters that a line of the node's picture may have.
fn screen_width() -> usize {
    terminal_width().map_or(MAX_WIDTH, usize::from).clamp(MIN_WIDTH, MAX_WIDTH)
}

/// Joins the legend's phrases on one line, or on two lines if one line would exceed `width`.
fn legend_lines(phrases: &[String], width: usize) -> String {
    let line = phrases.join("   ");
    if boxes::width(&line) <= width { line } else { line.replacen("   ", "\n", 1) }
}

/// The picture's first line, such as `lab: 2 sockets, 4 cores, 8 CPUs, 4 v100 GPUs`.
fn summary(node: &Node) -> String {
    let mut facts = Vec::new();
    if !node.sockets.is_empty() {
        facts.push(counted(node.sockets.len(), "socket"));
    }
    facts.push(counted(node.cores.len(), "core"));
    facts.push(counted(node.cpus().len(), "CPU"));
    if let Some(memory) = node.memory {
        facts.push(format!("{} of memory", memory.rounded()));
    }
    facts.push(match (node.gpus.len(), marks::common_type(node)) {
        (0, _) => "no GPUs".into(),
        (count, Some(kind)) => counted(count, &format!("{kind} GPU")),
        (count, None) => counted(count, "GPU"),
    });
    match &node.name {
        Some(name) => format!("{}: {}", clipped(&printable(name), 32), facts.join(", ")),
        None => facts.join(", "),
    }
}

/// Returns a line for each set of network cards, with the GPUs to which those cards are nearest.
/// The cards that are nearest to no GPU come last.
fn network_lines(node: &Node) -> Vec<BoxLine> {
    let mut sets: Vec<(Vec<&Nic>, Vec<NodeIndex>)> = Vec::new();
    for gpu in node.gpu_indices() {
        let nearest = node.nics_near(gpu);
        match sets.iter_mut().find(|(nics, _)| *nics == nearest) {
            Some((_, gpus)) => gpus.push(gpu),
            None => sets.push((nearest, vec![gpu])),
        }
    }
    let spare: Vec<&Nic> =
        node.nics.iter().filter(|nic| !sets.iter().any(|(nics, _)| nics.contains(nic))).collect();
    if !spare.is_empty() {
        sets.push((spare, Vec::new()));
    }
    let mut lines = Vec::new();
    for (nics, gpus) in sets {
        let names: Vec<&str> = nics.iter().map(|nic| &*nic.name).collect();
        let gpus = clipped(&named_gpus(&gpus), 14);
        lines.push(BoxLine::with_gpu_text(format!("{gpus}: {}", clipped(&names.join(" "), 28))));
    }
    lines
}

/// Fills the picture's box for a NUMA node or socket. A core is drawn as a column, with a cell for
/// each of its hardware threads.
struct RegionPainter<'a> {
    marks: &'a Marks,
    /// The width to which the text for each CPU in the picture is padded.
    cell_width: usize,
    /// The most cores that fit side by side in one box of the node's picture.
    cores_in_a_row: usize,
}

impl<'a> RegionPainter<'a> {
    fn new(marks: &'a Marks, screen_width: usize) -> Self {
        let cell_width = marks.widest_cpu_mark();
        let room = screen_width.saturating_sub(WIDTH_AROUND_MARKS + marks.widest_gpu_mark());
        let fitting = room.min(MAX_ROW_WIDTH) / (cell_width + 1);
        Self { marks, cell_width, cores_in_a_row: fitting.min(MAX_CORES_IN_A_ROW) }
    }

    fn paint(&self, region: &Region<'_>) -> TitledBox {
        let mut lines = Vec::new();
        for cache in &region.caches {
            let mut cache_lines = self.core_lines(&cache.cores);
            cache_lines.resize_with(cache_lines.len().max(cache.gpus.len()), BoxLine::default);
            for (line, &gpu) in cache_lines.iter_mut().zip(&cache.gpus) {
                line.gpu = self.marks.gpu(gpu).into();
            }
            if !lines.is_empty() {
                lines.push(BoxLine::rule());
            }
            lines.append(&mut cache_lines);
        }
        TitledBox { title: region.title.clone(), lines }
    }

    fn core_lines(&self, cores: &[&CpuSet]) -> Vec<BoxLine> {
        let mut lines = Vec::new();
        for row in cores.chunks(even_row_length(cores.len(), self.cores_in_a_row)) {
            let threads = row.iter().map(|core| core.len()).max().unwrap_or(0);
            // A blank line between two rows of cores shows which threads belong to the same core.
            if threads > 1 && !lines.is_empty() {
                lines.push(BoxLine::default());
            }
            for thread in 0..threads {
                lines.push(self.thread_line(row, thread));
            }
        }
        lines
    }

    /// Returns the picture's line that shows hardware thread number `thread` of each of `cores`.
    fn thread_line(&self, cores: &[&CpuSet], thread: usize) -> BoxLine {
        let mut cpus = Vec::new();
        let mut cells = Vec::new();
        for core in cores {
            let cpu = core.iter().nth(thread);
            let mark = cpu.map_or("", |cpu| self.marks.cpu(cpu));
            cells.push(format!("{mark:>0$}", self.cell_width));
            cpus.extend(cpu);
        }
        let label = if self.marks.shows_tasks { cpu_label(&cpus) } else { String::new() };
        BoxLine { label, cells: cells.join(" "), ..BoxLine::default() }
    }
}

/// Names a row's CPUs in a few characters: `0-7`, or `0,4…28` if the numbers are not consecutive.
fn cpu_label(cpus: &[usize]) -> String {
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
