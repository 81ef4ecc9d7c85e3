//! What the programs print for people and for other programs.

pub mod job_usage;
pub mod picture;
pub mod plan;
pub mod status;
pub mod steps;
pub mod usage;

use steprun_plan::message::printable;

/// Left-aligned columns, two spaces apart. No cell can break a line or drive a terminal.
pub fn columns<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows = rows.into_iter().map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<[String; N]> = [header.map(String::from)].into_iter().chain(rows).collect();
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let pad = |(cell, width): (&String, usize)| {
            cell.clone() + &" ".repeat(width + 2 - cell.chars().count())
        };
        row.iter().zip(widths).map(pad).collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
