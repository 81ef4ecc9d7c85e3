//! Reading the files that users and sites hand to us.

use std::char::REPLACEMENT_CHARACTER;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs::{Encoding, UTF_8};

/// What a file holds, and the size past which it is refused.
#[derive(Clone, Copy)]
pub struct FileKind {
    name: &'static str,
    mebibytes: u64,
}

impl FileKind {
    /// One with 1,024 `[[gpu]]` entries has 100 KiB.
    pub const CONFIG: Self = Self { name: "a config", mebibytes: 1 };
    /// It may hold a user's arguments and environment, which Linux limits to 6 MiB.
    pub const ALLOCATION: Self = Self { name: "an allocation", mebibytes: 8 };
    /// It sets variables, under the same limit.
    pub const PROLOG_OUTPUT: Self = Self { name: "a task prolog's output", mebibytes: 8 };
    /// A line of 256 bytes for each of 65,536 tasks.
    pub const MULTI_PROG: Self = Self { name: "a --multi-prog file", mebibytes: 16 };
    /// A line for each GPU of 10,000 nodes.
    pub const GRES_CONF: Self = Self { name: "a gres.conf", mebibytes: 16 };
    /// hwloc writes about 3 KiB for each CPU of a node that has 8,192.
    pub const TOPOLOGY: Self = Self { name: "a topology", mebibytes: 32 };
    /// PBS lists a host for each rank, and a job can have a million.
    pub const FROM_MANAGER: Self = Self { name: "a manager's file", mebibytes: 64 };

    /// A million lines of `--each-line`.
    pub const LIST: Self = Self { name: "a list of items", mebibytes: 128 };

    pub fn check_size(self, bytes: u64) -> Result<()> {
        let Self { name, mebibytes } = self;
        ensure!(bytes <= mebibytes << 20, "it is past the limit of {mebibytes} MiB for {name}");
        Ok(())
    }
}

/// The text of the file at `path`, as [`text_of`] gives it; `-` is standard input.
pub fn read_text(path: &Path, kind: FileKind) -> Result<String> {
    read(path, |source| text_of(source, kind))
}

/// The same, but without a byte order mark the bytes stay as they are, UTF-8 or not.
pub fn read_bytes(path: &Path, kind: FileKind) -> Result<Vec<u8>> {
    let bytes = read(path, |source| bytes_of(source, kind))?;
    Ok(match Encoding::for_bom(&bytes) {
        Some((encoding, length)) if encoding == UTF_8 => bytes[length..].into(),
        Some(_) => UTF_8.decode(&bytes).0.into_owned().into(),
        None => bytes,
    })
}

fn read<T>(path: &Path, contents: impl FnOnce(&mut dyn Read) -> Result<T>) -> Result<T> {
    if path == Path::new("-") {
        return contents(&mut io::stdin().lock()).context("cannot read standard input");
    }
    let outcome = File::open(path).map_err(Into::into).and_then(|mut file| contents(&mut file));
    outcome.with_context(|| format!("cannot read {}", path.display()))
}

fn bytes_of(source: impl Read, kind: FileKind) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take((kind.mebibytes << 20) + 1).read_to_end(&mut bytes)?;
    kind.check_size(bytes.len() as u64).map(|()| bytes)
}

/// A byte that is not UTF-8 becomes U+FFFD, so that a comment may have one. A parser gives what
/// is not a comment to [`check_utf8`].
pub fn text_of(source: impl Read, kind: FileKind) -> Result<String> {
    let bytes = bytes_of(source, kind)?;
    let (text, _, malformed) = UTF_8.decode(&bytes);
    // JSON has no comments, and a program that writes it may mean a U+FFFD.
    if malformed && text.trim_start().starts_with('{') {
        for (number, line) in (1..).zip(text.lines()) {
            check_utf8(line).map_err(|cause| anyhow!("line {number}: {cause}"))?;
        }
    }
    Ok(text.into_owned())
}

/// Refuses a part of a file in which [`text_of`] replaced a byte.
pub fn check_utf8(part: &str) -> Result<(), &'static str> {
    match part.contains(REPLACEMENT_CHARACTER) {
        true => Err("it has a byte that is not UTF-8; save the file as UTF-8"),
        false => Ok(()),
    }
}
