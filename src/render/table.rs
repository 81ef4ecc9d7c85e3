//! The one way in which steprun's programs draw a table.

use std::io;

use comfy_table::{ColumnConstraint, ContentArrangement, Row, Table, presets};
use steprun_plan::message::printable;

use super::usage::UNKNOWN;

/// The number of spaces between two columns.
const GAP: u16 = 2;

/// The widest column that is never wrapped. Such columns have ids, states and figures, which
/// would be misread if they were split over two lines.
const WIDEST_UNWRAPPED_COLUMN: u16 = 12;

/// The most lines that a row with wrapped cells takes on a terminal. Longer cells end in `…`.
const MAX_LINES_IN_A_ROW: usize = 6;

/// Draws a table of left-aligned columns, two spaces apart.
///
/// If standard output is a terminal, long cells are wrapped so that the table fits the terminal.
/// In a pipe or a file, each row is one line. A column in which every cell is empty or `unknown`
/// is left out. Control characters are escaped, so no cell can drive the terminal.
pub fn columns<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    columns_within(terminal_width(), header, rows)
}

/// Draws a table as [`columns`] does, for a screen that is `width` characters wide. With `None`,
/// no cell is wrapped.
pub fn columns_within<const N: usize>(
    width: Option<u16>,
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<[String; N]> = rows.into_iter().collect();
    let shown: Vec<usize> = (0..N)
        .filter(|&column| rows.is_empty() || rows.iter().any(|row| is_informative(&row[column])))
        .collect();

    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_truncation_indicator("…");
    table.set_header(shown.iter().map(|&column| header[column]));
    for cells in rows {
        let mut row = Row::from(shown.iter().map(|&column| printable(&cells[column])));
        row.max_height(MAX_LINES_IN_A_ROW);
        table.add_row(row);
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, GAP));
    }
    if let Some(width) = width {
        wrap_wide_columns(&mut table, width);
    }

    let mut text = String::new();
    for line in table.lines() {
        text += line.trim_end();
        text.push('\n');
    }
    text
}

fn is_informative(cell: &str) -> bool {
    !cell.is_empty() && cell != UNKNOWN
}

/// Makes `table` fit in `width` characters by wrapping its wide columns. A table that has too
/// many columns for that is made as narrow as it can be while its cells stay readable.
fn wrap_wide_columns(table: &mut Table, width: u16) {
    let content_widths = table.column_max_content_widths();
    let mut narrowest = 0;
    for (column, content_width) in table.column_iter_mut().zip(content_widths) {
        if content_width <= WIDEST_UNWRAPPED_COLUMN {
            column.set_constraint(ColumnConstraint::ContentWidth);
        }
        narrowest += content_width.min(WIDEST_UNWRAPPED_COLUMN) + GAP;
    }
    // The gap after the last column is trimmed from each line, so that gap needs no room.
    let width_with_last_gap = width.saturating_add(GAP).max(narrowest);
    table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width_with_last_gap);
}

/// The width, in characters, of the terminal that is standard output. `None` for a pipe or a file.
pub fn terminal_width() -> Option<u16> {
    // Unit tests compare whole tables, which must not depend on the terminal that runs the tests.
    if cfg!(test) {
        return None;
    }
    let size = steprun_sys::terminal::window_size(io::stdout()).ok()?;
    if size.ws_col == 0 { None } else { Some(size.ws_col) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: [&str; 3] = ["STEP", "NAME", "RESOURCES"];

    fn draw(width: Option<u16>, rows: &[[&str; 3]]) -> String {
        columns_within(width, HEADER, rows.iter().map(|row| row.map(String::from)))
    }

    #[test]
    fn columns_line_up_by_the_width_of_their_characters() {
        let table = draw(None, &[["0", "訓練する", "GPU 0"], ["10", "a\nb", "GPU 1"]]);
        assert_eq!(
            table,
            "STEP  NAME      RESOURCES\n0     訓練する  GPU 0\n10    a\\nb      GPU 1\n"
        );
    }

    #[test]
    fn a_wide_cell_is_wrapped_and_an_id_is_not() {
        let table = draw(Some(36), &[["1000000123", "train", "holds GPUs 0-3, CPUs 0-15"]]);
        let expected = [
            "STEP        NAME   RESOURCES",
            "1000000123  train  holds GPUs 0-3,",
            "                   CPUs 0-15",
        ];
        assert_eq!(table.lines().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_column_that_tells_nothing_is_left_out_unless_there_are_no_rows() {
        assert_eq!(draw(None, &[["0", "", UNKNOWN], ["1", "", UNKNOWN]]), "STEP\n0\n1\n");
        assert_eq!(draw(None, &[]), "STEP  NAME  RESOURCES\n");
    }
}
