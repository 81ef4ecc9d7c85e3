//! The file of `--param-file`: CSV as a spreadsheet saves it, with a header that names the columns.

use std::collections::HashMap;
use std::path::Path;

use steprun_plan::message::{Notice, Refusal, counted};

use super::dimension::{Dimension, check_name, is_whole_number};
use super::{MAX_ITEMS, line_ending, name_of_file, read_file};

/// The characters that spreadsheets put between cells. The choice depends on the user's language.
const DELIMITERS: [u8; 3] = [b',', b';', b'\t'];

/// How many lines of title may stand above the header row of a CSV file.
const MAX_TITLE_ROWS: usize = 20;

/// The text of a CSV file, and the name that messages give it.
struct CsvFile {
    name: String,
    text: String,
}

/// A row of a CSV file in which at least one cell is not blank.
struct Row {
    cells: csv::StringRecord,
    /// The row's place in the CSV file's text, in bytes.
    span: std::ops::Range<usize>,
}

impl Row {
    /// Returns the CSV row's cells that are not blank, without the spaces around them.
    fn filled_cells(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().map(str::trim).filter(|cell| !cell.is_empty())
    }
}

/// Reads the columns of `--param-file` as a sweep's parameters. Remarks about how the file was read
/// are added to `notices`.
pub fn read(path: &Path, notices: &mut Vec<Notice>) -> Result<Dimension, Refusal> {
    let file = CsvFile::read(path)?;
    let (delimiter, title_rows) = file.find_header();
    let mut rows = file.rows(delimiter).skip(title_rows);
    let Some(header) = rows.next() else {
        return Err(Refusal::bad_flag(format!("{} is empty", file.name))
            .remedy("name the parameters in its first row, and give a row for each item"));
    };
    if title_rows > 0 {
        file.ensure_title_is_no_header(delimiter, &header)?;
        let line = file.line_of(&header);
        notices.push(Notice::note(format!(
            "the header of {} is line {line}; the text above it is skipped",
            file.name
        )));
    }
    let names = file.names_in(&header)?;

    let mut values = Vec::new();
    let mut row_starts = Vec::new();
    for row in rows {
        if row_starts.len() == MAX_ITEMS {
            let cause = format!("{} is past the limit of {MAX_ITEMS} rows", file.name);
            return Err(Refusal::bad_flag(cause).remedy("split the file into several sweeps"));
        }
        values.extend(file.values_in(&row, &header)?);
        row_starts.push(row.span.start);
    }
    if values.is_empty() {
        return Err(Refusal::bad_flag(format!("{} has no row below its header", file.name))
            .remedy("name the parameters in its first row, and give a row for each item"));
    }
    let dimension = Dimension { names, values };
    file.ensure_rows_differ(&dimension, &row_starts)?;
    if let Some(value) = dimension.values.iter().find(|value| has_decimal_comma(value))
        && delimiter != b','
    {
        notices.push(Notice::warning(format!(
            "{} has the value {value}, which the command gets as it is, with its comma",
            file.name
        )));
    }
    Ok(dimension)
}

impl CsvFile {
    fn read(path: &Path) -> Result<Self, Refusal> {
        let name = name_of_file(path);
        let bytes = read_file(path)?;
        let first_bad_byte = match std::str::from_utf8(&bytes) {
            Err(error) => error.valid_up_to(),
            Ok(text) => match text.find('\0') {
                Some(offset) => offset,
                None => return Ok(Self { name, text: text.into() }),
            },
        };
        let line = line_at(&bytes, first_bad_byte);
        Err(Refusal::bad_flag(format!("line {line} of {name} is not text in UTF-8"))
            .remedy("have the spreadsheet save the file as \"CSV UTF-8\""))
    }

    /// Returns the CSV file's rows that are not blank.
    fn rows(&self, delimiter: u8) -> impl Iterator<Item = Row> {
        let mut reader = csv::ReaderBuilder::new()
            .delimiter(delimiter)
            .has_headers(false)
            .flexible(true)
            .from_reader(self.text.as_bytes());
        let all_rows = std::iter::from_fn(move || {
            let mut cells = csv::StringRecord::new();
            let start = reader.position().byte() as usize;
            // The CSV reader fails only on input errors and bad UTF-8, and text in memory has
            // neither.
            match reader.read_record(&mut cells) {
                Ok(true) => Some(Row { cells, span: start..reader.position().byte() as usize }),
                Ok(false) | Err(_) => None,
            }
        });
        all_rows.filter(|row| row.filled_cells().next().is_some())
    }

    /// Returns the file's delimiter, and how many rows of title come before the header.
    ///
    /// A title has one cell. So the header is the first row of several cells, if the cells of that
    /// row can be names. A file with no such row has one column, whose name is in the first row.
    fn find_header(&self) -> (u8, usize) {
        let mut candidates = Vec::new();
        for delimiter in DELIMITERS {
            let mut rows = self.rows(delimiter).take(MAX_TITLE_ROWS + 1).enumerate();
            let Some((title_rows, row)) = rows.find(|(_, row)| row.filled_cells().count() > 1)
            else {
                continue;
            };
            let has_only_names = row.filled_cells().all(|cell| check_name(cell).is_ok());
            // If the CSV file's very first row has a cell that is no valid name, the row still
            // counts as the header, so that the bad name is reported and the row is not taken for
            // one long cell.
            if has_only_names || title_rows == 0 {
                candidates.push((!has_only_names, row.span.start, delimiter, title_rows));
            }
        }
        match candidates.into_iter().min() {
            Some((_, _, delimiter, title_rows)) => (delimiter, title_rows),
            None => (b',', 0),
        }
    }

    /// Refuses a CSV file whose first line could be either a title above `header`, or the name of the
    /// only column, in which case `header` is just a value with a comma or a semicolon in it. A
    /// spreadsheet saves a real title with empty cells beside it, so such a title is not in doubt.
    fn ensure_title_is_no_header(&self, delimiter: u8, header: &Row) -> Result<(), Refusal> {
        let Some(first) = self.rows(delimiter).next() else { return Ok(()) };
        if first.cells.len() > 1 || check_name(first.cells[0].trim()).is_err() {
            return Ok(());
        }
        let line = self.line_of(header);
        Err(self
            .refuse(&first, &format!("could be a title above line {line}, or name the only column"))
            .detail("if it is a title, remove it")
            .remedy(
                "if it names the column, quote each value that has a comma, a semicolon or a tab",
            ))
    }

    /// Returns the names of a CSV file's columns. Spreadsheets also save empty columns, which have
    /// no name.
    fn names_in(&self, header: &Row) -> Result<Vec<String>, Refusal> {
        let mut names = Vec::new();
        for name in header.filled_cells() {
            if let Err(rule) = check_name(name) {
                return Err(self
                    .refuse(header, &format!("must name the columns, and has \"{name:.60}\""))
                    .detail(rule)
                    .remedy("start the file with a row of names, such as lr,seed"));
            }
            names.push(name.to_owned());
        }
        Ok(names)
    }

    /// Returns a CSV row's value for each column that the header names.
    fn values_in(&self, row: &Row, header: &Row) -> Result<Vec<String>, Refusal> {
        let raw_text = &self.text.as_bytes()[row.span.clone()];
        let has_line_break = row.cells.iter().any(|cell| cell.contains(['\n', '\r']));
        if has_line_break && memchr::memchr_iter(b'"', raw_text).count() % 2 == 1 {
            return Err(self
                .refuse(row, "has a double quote that is not closed")
                .remedy("close the quote; inside a quoted value, write \"\" for a quote"));
        }
        // A header such as `lr, seed` shows that this CSV file has spaces around its cells only for
        // layout, and not as part of the values.
        let is_padded = header.cells.iter().any(|name| name != name.trim());
        let mut values = Vec::new();
        for column in 0..row.cells.len().max(header.cells.len()) {
            let name = header.cells.get(column).unwrap_or_default().trim();
            match row.cells.get(column) {
                None if name.is_empty() => {}
                None => return Err(self.refuse_shape(row, header, &format!("has no {name}"))),
                Some(cell) if name.is_empty() && cell.trim().is_empty() => {}
                Some(_) if name.is_empty() => {
                    let fault = format!("has a value in column {}, which has no name", column + 1);
                    return Err(self.refuse_shape(row, header, &fault));
                }
                // After a space, the CSV reader takes a quote for part of the value.
                Some(cell)
                    if is_padded && cell.starts_with(' ') && cell.trim().starts_with('"') =>
                {
                    return Err(self
                        .refuse(row, "has a space before a quoted value")
                        .remedy("put the opening quote right after the comma or semicolon"));
                }
                Some(cell) if is_padded => values.push(cell.trim().to_owned()),
                Some(cell) => values.push(cell.to_owned()),
            }
        }
        Ok(values)
    }

    /// Refuses two rows with the same values, since `--resume` knows an item by its values.
    fn ensure_rows_differ(&self, table: &Dimension, row_starts: &[usize]) -> Result<(), Refusal> {
        let mut start_by_values = HashMap::new();
        for (values, &start) in table.values.chunks(table.names.len()).zip(row_starts) {
            if let Some(earlier_start) = start_by_values.insert(values, start) {
                let earlier = line_at(self.text.as_bytes(), earlier_start);
                let later = line_at(self.text.as_bytes(), start);
                let cause = format!("lines {earlier} and {later} of {} are the same", self.name);
                return Err(Refusal::bad_flag(cause)
                    .remedy("remove one; to run every row twice, add --param repeat=1-2"));
            }
        }
        Ok(())
    }

    fn line_of(&self, row: &Row) -> usize {
        line_at(self.text.as_bytes(), row.span.start)
    }

    fn refuse(&self, row: &Row, fault: &str) -> Refusal {
        Refusal::bad_flag(format!("line {} of {} {fault}", self.line_of(row), self.name))
    }

    /// The refusal of a row whose cells do not line up with the header's.
    fn refuse_shape(&self, row: &Row, header: &Row, fault: &str) -> Refusal {
        let names: Vec<&str> = header.filled_cells().collect();
        self.refuse(row, fault)
            .detail(format!(
                "the header, line {}, names {}: {:.200}",
                self.line_of(header),
                counted(names.len(), "column"),
                names.join(", ")
            ))
            .remedy(
                "remove titles and notes, name every column, and quote values that have a comma",
            )
    }
}

/// Returns the number of the line at this byte offset. The CSV reader's offset for a row lies
/// before any empty lines above the row, so line endings at the offset are skipped first.
fn line_at(text: &[u8], offset: usize) -> usize {
    let skipped = text[offset..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
    1 + memchr::memchr_iter(line_ending(text), &text[..offset + skipped]).count()
}

/// Whether `value` is a number such as `0,1` or `1,00E-03`, which most programs would misread.
fn has_decimal_comma(value: &str) -> bool {
    let Some((whole, fraction)) = value.trim_start_matches('-').split_once(',') else {
        return false;
    };
    is_whole_number(whole) && format!("0.{fraction}").parse::<f64>().is_ok()
}
