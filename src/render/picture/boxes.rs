//! Draws titled boxes of equal width, with as many boxes side by side as fit on the screen.

/// The characters that a box's left and right borders, and the spaces inside them, add to a line.
const BORDER_WIDTH: usize = 4;

/// One box of the picture, such as the box of a NUMA node.
pub struct TitledBox {
    pub title: String,
    pub lines: Vec<BoxLine>,
}

/// One line inside a box of the node's picture. The line has up to three fields, which line up
/// across all the boxes.
#[derive(Default)]
pub struct BoxLine {
    /// The label before a row of CPUs in the node's picture: their numbers, such as `0-7`.
    pub label: String,
    /// The short texts that stand for a row of CPUs in the picture, with spaces between them.
    pub cells: String,
    /// The text about a GPU that is drawn to the right of the CPUs.
    pub gpu: String,
    /// Whether this line of the node's picture is a dashed rule across its box, with no text.
    pub is_rule: bool,
}

impl BoxLine {
    pub fn rule() -> Self {
        Self { is_rule: true, ..Self::default() }
    }

    pub fn with_gpu_text(gpu: String) -> Self {
        Self { gpu, ..Self::default() }
    }
}

/// The number of characters in `text`.
pub fn width(text: &str) -> usize {
    text.chars().count()
}

/// Cuts `text` to at most `max_width` characters, of which the last is `…` if anything was cut.
pub fn clipped(text: &str, max_width: usize) -> String {
    if width(text) <= max_width {
        text.into()
    } else {
        text.chars().take(max_width - 1).chain(['…']).collect()
    }
}

/// Draws `boxes` in rows that are at most `screen_width` characters wide, or one box wide.
pub fn grid(boxes: &[TitledBox], screen_width: usize) -> String {
    let layout = Layout::of(boxes);
    let fitting = (screen_width + 1) / (layout.inside + BORDER_WIDTH + 1);
    let mut picture = String::new();
    for row in boxes.chunks(even_row_length(boxes.len(), fitting)) {
        let height = row.iter().map(|titled| titled.lines.len()).max().unwrap_or(0);
        let outlines: Vec<Vec<String>> =
            row.iter().map(|titled| layout.outline(titled, height)).collect();
        for line in 0..outlines[0].len() {
            let pieces: Vec<&str> = outlines.iter().map(|outline| outline[line].as_str()).collect();
            picture += &pieces.join(" ");
            picture.push('\n');
        }
    }
    picture
}

/// How many of `count` things to put in each row, where at most `fitting` things fit in a row. The
/// rows come out as equal as they can: four things are drawn as two and two, not three and one.
pub fn even_row_length(count: usize, fitting: usize) -> usize {
    let rows = count.div_ceil(fitting.max(1)).max(1);
    count.div_ceil(rows).max(1)
}

/// The widths that all the boxes of a picture share: of each field of a line, and of a whole line.
#[derive(Default)]
struct Layout {
    label: usize,
    cells: usize,
    gpu: usize,
    inside: usize,
}

impl Layout {
    fn of(boxes: &[TitledBox]) -> Self {
        let mut layout = Self::default();
        for line in boxes.iter().flat_map(|titled| &titled.lines) {
            layout.label = layout.label.max(width(&line.label));
            layout.cells = layout.cells.max(width(&line.cells));
            layout.gpu = layout.gpu.max(width(&line.gpu));
        }
        layout.inside = width(&layout.fields(&BoxLine::default()));
        for titled in boxes {
            layout.inside = layout.inside.max(width(&titled.title) + 2);
        }
        layout
    }

    /// Joins the fields of a line in the node's picture, each padded to its width: a label, a row
    /// of CPUs, and a GPU's text.
    fn fields(&self, line: &BoxLine) -> String {
        let mut text = String::new();
        if self.label > 0 {
            let noun = if line.label.is_empty() { "   " } else { "CPU" };
            text += &format!("{noun} {:1$}  ", line.label, self.label);
        }
        text += &format!("{:1$}", line.cells, self.cells);
        if self.gpu > 0 {
            text += &format!(" │ {:1$}", line.gpu, self.gpu);
        }
        text
    }

    /// Draws one box of the node's picture with its borders. Blank lines fill the box to `height`
    /// lines inside.
    fn outline(&self, titled: &TitledBox, height: usize) -> Vec<String> {
        let inside = self.inside;
        let blank = BoxLine::default();
        let mut outline = vec![format!("┌─{:─<inside$}─┐", format!(" {} ", titled.title))];
        for row in 0..height {
            let line = titled.lines.get(row).unwrap_or(&blank);
            let text = if line.is_rule { "╌".repeat(inside) } else { self.fields(line) };
            outline.push(format!("│ {text:inside$} │"));
        }
        outline.push(format!("└─{}─┘", "─".repeat(inside)));
        outline
    }
}
