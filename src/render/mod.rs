//! What the programs print for people and for other programs.

mod advice;
pub mod gather;
pub mod gpus;
mod job_advice;
pub mod job_usage;
pub mod logger;
pub mod picture;
pub mod plan;
pub mod slurm_usage;
pub mod status;
pub mod step_report;
pub mod steps;
pub mod usage;
pub mod waste;

use std::ffi::OsString;

use steprun_plan::message::printable;

/// As a shell would take them. A byte that is not UTF-8 is written as `\xff`.
pub fn shell_words(words: &[OsString]) -> String {
    let quoted = |word: &OsString| {
        let chunks = word.as_encoded_bytes().utf8_chunks();
        let text: String =
            chunks.map(|it| format!("{}{}", it.valid(), it.invalid().escape_ascii())).collect();
        let is_plain = |it: char| it.is_alphanumeric() || "%+,-./:=@_{}".contains(it);
        match !text.is_empty() && text.chars().all(is_plain) {
            true => text,
            false => format!("'{}'", text.replace('\'', r"'\''")),
        }
    };
    Vec::from_iter(words.iter().map(quoted)).join(" ")
}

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
