//! Reading the files that users and sites hand to us.
#![forbid(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs::UTF_8;

use crate::limits::MAX_FILE_BYTES;

/// The text of the file at `path`; `-` is standard input.
pub fn read_text(path: &Path) -> Result<String> {
    if path == Path::new("-") {
        return text_of(io::stdin().lock()).context("cannot read standard input");
    }
    File::open(path)
        .map_err(Into::into)
        .and_then(text_of)
        .with_context(|| format!("cannot read {}", path.display()))
}

pub fn text_of(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "it is larger than the limit of {} MiB",
        MAX_FILE_BYTES >> 20
    );
    let (text, _, malformed) = UTF_8.decode(&bytes);
    ensure!(!malformed, "it is not UTF-8 text; save it as UTF-8");
    Ok(text.into_owned())
}
