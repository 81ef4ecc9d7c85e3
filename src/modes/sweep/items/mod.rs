//! The list of a sweep's items: the indices of an array, the lines of a file, or a grid.

mod array;
mod dimension;
mod grid;
mod lines;
mod table;

use std::path::Path;

use steprun_discover::input::{FileKind, read_bytes};
use steprun_plan::message::{Notice, Refusal, counted};

use self::array::Array;
use self::grid::Grid;
use self::lines::Lines;
use crate::spec::{ItemContent, ItemValues, SweepFlags};

/// The most items that a sweep may have.
const MAX_ITEMS: usize = 1_000_000;
/// The longest line, or list of parameters, that a sweep's item may have. Linux allows 128 KiB in
/// one argument or variable.
const MAX_TEXT_BYTES: usize = 127 << 10;

/// The items of a sweep, in the order in which they start. An item's *position* is its place in
/// this list, from 0. Its *index* is the number that the user sees.
pub struct Items {
    source: ItemSource,
    numbers: Vec<ItemNumbers>,
    /// The `%N` of `--array`: how many items may run at once.
    pub most_at_once: Option<usize>,
    /// Notes and warnings about how the sweep's items were read from its flags and files.
    pub notices: Vec<Notice>,
}

/// Where the text or the parameters of a sweep's items come from.
enum ItemSource {
    /// The items of `--array` alone are just numbers.
    Numbers,
    Lines(Lines),
    Grid(Grid),
}

struct ItemNumbers {
    /// The line of the sweep's item in its file, or the item's place in the parameter grid, from 1.
    in_source: u32,
    /// The number by which the user knows a sweep's item. It differs from the item's place in a
    /// parameter grid only if the grid has grown before a `--resume`.
    index: u32,
}

impl Items {
    /// Reads the sweep's items that the flags describe, which may consume standard input.
    pub fn read(flags: &SweepFlags) -> Result<Self, Refusal> {
        let array = match &flags.array {
            Some(text) => Array::parse(text)?,
            None => Array::default(),
        };
        let mut notices = Vec::new();
        let source = if let Some(path) = &flags.each_line {
            let lines = Lines::read(path, flags.lines_are_commands)?;
            notices.extend(lines.warning());
            ItemSource::Lines(lines)
        } else if flags.is_grid() {
            ItemSource::Grid(Grid::read(flags.param_file.as_deref(), &flags.param, &mut notices)?)
        } else {
            ItemSource::Numbers
        };
        let chosen = match &source {
            ItemSource::Numbers => array.indices.ok_or_else(array::has_only_a_limit)?,
            ItemSource::Lines(lines) => {
                let mut numbers = choose(array.indices, lines.count(), "line")?;
                numbers.retain(|&number| lines.is_item(number));
                numbers
            }
            ItemSource::Grid(grid) => choose(array.indices, grid.count(), "item")?,
        };
        let numbers = chosen.into_iter().map(|index| ItemNumbers { in_source: index, index });
        Ok(Self { source, numbers: numbers.collect(), most_at_once: array.most_at_once, notices })
    }

    pub fn count(&self) -> usize {
        self.numbers.len()
    }

    pub fn is_grid(&self) -> bool {
        matches!(self.source, ItemSource::Grid(_))
    }

    pub fn index(&self, position: usize) -> u32 {
        self.numbers[position].index
    }

    /// Changes the number that the user sees for a sweep's item. The item's values stay the same.
    pub fn set_index(&mut self, position: usize, index: u32) {
        self.numbers[position].index = index;
    }

    pub fn values(&self, position: usize) -> ItemValues {
        let ItemNumbers { in_source, index } = self.numbers[position];
        let content = match &self.source {
            ItemSource::Numbers => ItemContent::Number,
            ItemSource::Lines(lines) => ItemContent::Line(lines.text(in_source).into()),
            ItemSource::Grid(grid) => ItemContent::Parameters(grid.parameters(in_source)),
        };
        ItemValues { index, content }
    }

    pub fn iter(&self) -> impl Iterator<Item = ItemValues> {
        (0..self.count()).map(|position| self.values(position))
    }
}

/// Returns the numbers of the lines or grid combinations that a sweep runs: those that `--array`
/// has `picked` out of 1 to `count`, or else all of them.
fn choose(picked: Option<Vec<u32>>, count: usize, noun: &str) -> Result<Vec<u32>, Refusal> {
    let Some(picked) = picked else {
        return Ok((1..=count as u32).collect());
    };
    match picked.iter().find(|&&number| number == 0 || number as usize > count) {
        None => Ok(picked),
        Some(missing) => {
            let cause = format!("--array picks {noun} {missing}, out of {}", counted(count, noun));
            Err(Refusal::bad_flag(cause).remedy(format!("the {noun}s are numbered from 1")))
        }
    }
}

/// Reads the whole file of `--each-line` or `--param-file`, without its byte order mark. `-` is
/// standard input.
fn read_file(path: &Path) -> Result<Vec<u8>, Refusal> {
    read_bytes(path, FileKind::LIST).map_err(|error| Refusal::bad_flag(format!("{error:#}")))
}

/// Returns what messages call the file of `--each-line` or `--param-file`.
fn name_of_file(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}

/// Returns the byte that ends the lines of `text`. Old Mac programs end a line with CR alone.
fn line_ending(text: &[u8]) -> u8 {
    if text.contains(&b'\n') { b'\n' } else { b'\r' }
}
