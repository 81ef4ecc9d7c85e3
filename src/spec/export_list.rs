//! The syntax of `--export`'s list: `ALL,NAME,OTHER='a,b'`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// Returns the name and value of each variable that `--export=list` sets.
pub fn assignments(list: &OsStr) -> Vec<(OsString, OsString)> {
    let items = split_outside_quotes(list.as_bytes());
    let pairs = items.iter().filter_map(|item| assignment(item));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

/// Splits `NAME=value` at its first equals sign. Returns `None` for a bare name.
pub fn assignment(text: &[u8]) -> Option<(&OsStr, &OsStr)> {
    let at = memchr::memchr(b'=', text)?;
    Some((OsStr::from_bytes(&text[..at]), OsStr::from_bytes(&text[at + 1..])))
}

/// Splits the value of `--export` at its commas. A value that starts with a quote runs to the
/// closing quote, and may contain commas.
pub fn split_outside_quotes(list: &[u8]) -> Vec<Vec<u8>> {
    let mut items = Vec::new();
    let mut item = Vec::new();
    let mut quote = None;
    for (at, &byte) in list.iter().enumerate() {
        let begins_value = matches!(item.last(), None | Some(b'='));
        match (byte, quote) {
            (_, Some(open)) if byte == open => quote = None,
            (b'\'' | b'"', None) if begins_value && list[at + 1..].contains(&byte) => {
                quote = Some(byte)
            }
            (b',', None) => items.push(std::mem::take(&mut item)),
            _ => item.push(byte),
        }
    }
    items.push(item);
    items
}
