//! Reads the files that users, sites and managers hand to steprun, with a limit on their size.

use std::char::REPLACEMENT_CHARACTER;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs::{Encoding, UTF_8};

/// A kind of input file, and the size past which a file of that kind is refused.
#[derive(Clone, Copy)]
pub struct FileKind {
    name: &'static str,
    mebibytes: u64,
}

impl FileKind {
    /// A config file of steprun. A config with 1,024 `[[gpu]]` entries has 100 KiB.
    pub const CONFIG: Self = Self { name: "a config", mebibytes: 1 };
    /// An `--allocation` file. Such a file may hold a user's arguments and environment, which Linux
    /// limits to 6 MiB.
    pub const ALLOCATION: Self = Self { name: "an allocation", mebibytes: 8 };
    /// What a task prolog prints. The output sets environment variables, which Linux limits to 6
    /// MiB.
    pub const PROLOG_OUTPUT: Self = Self { name: "a task prolog's output", mebibytes: 8 };
    /// A `--multi-prog` file, with room for a line of 256 bytes for each of 65,536 tasks.
    pub const MULTI_PROG: Self = Self { name: "a --multi-prog file", mebibytes: 16 };
    /// Slurm's `gres.conf`, with room for a line for each GPU of 10,000 nodes.
    pub const GRES_CONF: Self = Self { name: "a gres.conf", mebibytes: 16 };
    /// A `--topology` file. hwloc writes about 3 KiB for each CPU, and a node can have 8,192.
    pub const TOPOLOGY: Self = Self { name: "a topology", mebibytes: 32 };
    /// A file that a resource manager wrote. PBS lists a host for each rank, and a job can have a
    /// million ranks.
    pub const FROM_MANAGER: Self = Self { name: "a manager's file", mebibytes: 64 };

    /// A file of values to run a command for, as with `--each-line`, with room for a million lines.
    pub const LIST: Self = Self { name: "a list of items", mebibytes: 128 };

    /// Fails if a file of `bytes` bytes is too large for this kind of file.
    pub fn check_size(self, bytes: u64) -> Result<()> {
        let Self { name, mebibytes } = self;
        ensure!(bytes <= mebibytes << 20, "it is past the limit of {mebibytes} MiB for {name}");
        Ok(())
    }
}

/// Reads the file at `path` as text, decoded by [`text_of`]. The path `-` is standard input.
pub fn read_text(path: &Path, kind: FileKind) -> Result<String> {
    read(path, |source| text_of(source, kind))
}

/// Reads the file at `path` and keeps its bytes as they are, UTF-8 or not. Only a file that starts
/// with a byte order mark is converted to UTF-8. The path `-` is standard input.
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
    let outcome = match File::open(path) {
        Ok(mut file) => contents(&mut file),
        Err(error) => Err(error.into()),
    };
    outcome.with_context(|| format!("cannot read {}", path.display()))
}

fn bytes_of(source: impl Read, kind: FileKind) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take((kind.mebibytes << 20) + 1).read_to_end(&mut bytes)?;
    kind.check_size(bytes.len() as u64)?;
    Ok(bytes)
}

/// Reads `source` as UTF-8, or as UTF-16 if it starts with that byte order mark.
///
/// A byte that is not UTF-8 becomes U+FFFD, so that a comment in another encoding does no harm. The
/// parser of the text must pass everything but comments to [`check_utf8`].
pub fn text_of(source: impl Read, kind: FileKind) -> Result<String> {
    let bytes = bytes_of(source, kind)?;
    let (text, _, malformed) = UTF_8.decode(&bytes);
    // Decoding has replaced each byte that is not UTF-8 by U+FFFD, a character that valid JSON may
    // also contain on purpose. So a JSON file is checked for such bytes here, where it is still
    // known whether a byte was replaced. JSON has no comments in which such a byte would be
    // harmless.
    if malformed && text.trim_start().starts_with('{') {
        for (number, line) in (1..).zip(text.lines()) {
            check_utf8(line).map_err(|cause| anyhow!("line {number}: {cause}"))?;
        }
    }
    Ok(text.into_owned())
}

/// Fails if `part`, a piece of a file's text, has the U+FFFD that [`text_of`] puts in place of a
/// byte that is not UTF-8.
pub fn check_utf8(part: &str) -> Result<(), &'static str> {
    if part.contains(REPLACEMENT_CHARACTER) {
        return Err("it has a byte that is not UTF-8; save the file as UTF-8");
    }
    Ok(())
}
