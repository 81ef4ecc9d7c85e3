//! What the programs print for people and for other programs: tables, pictures, JSON and messages.
//!
//! The functions here turn values into text. They take plain values and the types of the crates,
//! and do not read the node, the ledger or the network themselves.

mod advice;
pub mod gpus;
mod job_advice;
pub mod job_usage;
pub mod logger;
pub mod metrics;
pub mod picture;
pub mod plan;
pub mod slurm_usage;
pub mod step_report;
pub mod steps;
mod table;
pub mod usage;
pub mod waste;

use std::ffi::{OsStr, OsString};

pub use self::table::columns;

/// Writes a command line so that a shell would split it into the same words.
pub fn shell_words(words: &[OsString]) -> String {
    let quoted: Vec<String> = words.iter().map(|word| shell_word(word)).collect();
    quoted.join(" ")
}

/// Quotes one word for a shell, if the word needs quotes. A byte that is not part of valid UTF-8
/// is written as an escape such as `\xff`.
fn shell_word(word: &OsStr) -> String {
    let mut text = String::new();
    for chunk in word.as_encoded_bytes().utf8_chunks() {
        text += chunk.valid();
        text += &chunk.invalid().escape_ascii().to_string();
    }
    if !text.is_empty() && text.chars().all(needs_no_quotes) {
        return text;
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn needs_no_quotes(character: char) -> bool {
    character.is_alphanumeric() || "%+,-./:=@_{}".contains(character)
}
