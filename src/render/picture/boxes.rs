//! Boxes of equal width, as many side by side as fit.

pub const WIDTH: usize = 100;

pub struct Frame {
    pub title: String,
    pub lines: Vec<Line>,
}

#[derive(Default)]
pub struct Line {
    /// Which CPUs the cells are.
    pub label: String,
    pub cells: String,
    pub gpu: String,
    pub is_rule: bool,
}

impl Line {
    pub fn rule() -> Self {
        Self { is_rule: true, ..Self::default() }
    }
}

pub fn width(text: &str) -> usize {
    text.chars().count()
}

pub fn clipped(text: &str, most: usize) -> String {
    if width(text) <= most {
        text.into()
    } else {
        text.chars().take(most - 1).chain(['…']).collect()
    }
}

pub fn grid(frames: &[Frame]) -> String {
    let widest = |part: fn(&Line) -> &str| {
        frames
            .iter()
            .flat_map(|frame| &frame.lines)
            .map(|line| width(part(line)))
            .max()
            .unwrap_or(0)
    };
    let (labels, cells, gpus) =
        (widest(|it| &it.label), widest(|it| &it.cells), widest(|it| &it.gpu));
    let text = |line: &Line| {
        let label = match (labels, line.label.as_str()) {
            (0, _) => String::new(),
            (_, "") => " ".repeat(labels + 6),
            (_, label) => format!("CPU {label:labels$}  "),
        };
        let gap = if gpus == 0 { "" } else { " │ " };
        format!("{label}{:cells$}{gap}{:gpus$}", line.cells, line.gpu)
    };
    let titles = frames.iter().map(|frame| width(&frame.title) + 2);
    let inner = titles.fold(width(&text(&Line::default())), usize::max);
    let outline = |frame: &Frame, height: usize| {
        let blank = Line::default();
        let body = (0..height).map(|row| match frame.lines.get(row).unwrap_or(&blank) {
            line if line.is_rule => format!("│ {:╌<inner$} │", ""),
            line => format!("│ {:inner$} │", text(line)),
        });
        let top = format!("┌─{:─<inner$}─┐", format!(" {} ", frame.title));
        [top].into_iter().chain(body).chain([format!("└─{:─<inner$}─┘", "")]).collect::<Vec<_>>()
    };
    // Rows of equal length read best: four boxes as two and two, not three and one.
    let fitting = ((WIDTH + 1) / (inner + 5)).max(1);
    let per_row = frames.len().div_ceil(frames.len().div_ceil(fitting).max(1)).max(1);
    let mut picture = String::new();
    for row in frames.chunks(per_row) {
        let height = row.iter().map(|frame| frame.lines.len()).max().unwrap_or(0);
        let outlines: Vec<_> = row.iter().map(|frame| outline(frame, height)).collect();
        for line in 0..height + 2 {
            picture += &outlines.iter().map(|it| it[line].as_str()).collect::<Vec<_>>().join(" ");
            picture.push('\n');
        }
    }
    picture
}
