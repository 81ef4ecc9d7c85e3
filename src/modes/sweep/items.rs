//! What a sweep runs: the indices of `--array`, or the lines of `--each-line`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use steprun_discover::input::{FileKind, read_bytes};
use steprun_ledger::stable_hash;
use steprun_plan::message::Refusal;

use crate::spec::SweepFlags;

const MAX_ITEMS: usize = 1_000_000;
/// The kernel takes 128 KiB in one word or variable.
const MAX_LINE_BYTES: usize = 127 << 10;

type Span = (u32, u32);

pub struct Items {
    /// Ascending: an array's indices, or the numbers of lines, from 1.
    pub indices: Vec<u32>,
    /// A list's text, and where each of its lines begins and ends.
    lines: Option<(Vec<u8>, Vec<Span>)>,
    /// `%N`.
    pub most_at_once: Option<usize>,
}

impl Items {
    pub fn read(flags: &SweepFlags) -> Result<Self> {
        let (chosen, most_at_once) = flags.array.as_deref().map_or(Ok((None, None)), array)?;
        let Some(path) = &flags.each_line else {
            let Some(indices) = chosen else { bail!(bad_array("%N", "it has no index")) };
            return Ok(Self { indices, lines: None, most_at_once });
        };
        let text = read_bytes(path, FileKind::LIST)?;
        let spans = lines(&text, path)?;
        let is_blank =
            |&(start, end): &(u32, u32)| text[start as usize..end as usize].trim_ascii().is_empty();
        let has = |&number: &u32| {
            number > 0 && spans.get(number as usize - 1).is_some_and(|it| !is_blank(it))
        };
        if let Some(lacking) =
            chosen.iter().flatten().find(|&&it| it == 0 || it as usize > spans.len())
        {
            let cause =
                format!("--array picks line {lacking}, and the lines are 1-{}", spans.len());
            bail!(Refusal::bad_flag(cause));
        }
        let mut indices = chosen.unwrap_or_else(|| (1..=spans.len() as u32).collect());
        indices.retain(has);
        Ok(Self { indices, lines: Some((text, spans)), most_at_once })
    }

    pub fn are_lines(&self) -> bool {
        self.lines.is_some()
    }

    pub fn text(&self, index: u32) -> OsString {
        let Some((text, spans)) = &self.lines else { return index.to_string().into() };
        let (start, end) = spans[index as usize - 1];
        OsString::from_vec(text[start as usize..end as usize].into())
    }

    /// Tells this list from another.
    pub fn fingerprint(&self) -> String {
        let add = |sum: u64, &index: &u32| {
            stable_hash(&format!("{sum} {index} {:?}", self.text(index).into_vec()))
        };
        format!("{:016x}", self.indices.iter().fold(0, add))
    }
}

fn bad_array(text: &str, cause: &str) -> Refusal {
    Refusal::bad_flag(format!("--array={text:.80}: {cause}"))
        .remedy("write indices and ranges, as in 1-40, 0,8-20:4 or 1-40%4")
}

/// As `sbatch` reads it: the indices, if any are given, and the number after `%`.
pub fn array(text: &str) -> Result<(Option<Vec<u32>>, Option<usize>), Refusal> {
    let number = |word: &str| {
        let number = word.trim().parse::<u32>().ok().filter(|_| !word.contains('+'));
        number.ok_or_else(|| {
            bad_array(text, &format!("\"{word:.20}\" is not a number up to {}", u32::MAX))
        })
    };
    let (list, limit) =
        text.split_once('%').map_or((text, None), |(list, limit)| (list, Some(limit)));
    // To sbatch too, 0 is no limit.
    let limit = limit.map(number).transpose()?.filter(|&it| it > 0).map(|it| it as usize);
    let list = list.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(list);
    if list.is_empty() && text.contains('%') {
        return Ok((None, limit));
    }
    let mut indices = Vec::new();
    for entry in list.split(',') {
        let (range, step) = entry.split_once(':').unwrap_or((entry, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last, step) = (number(first)?, number(last)?, number(step)? as usize);
        if first > last || step == 0 {
            return Err(bad_array(text, &format!("{entry} has no index")));
        } else if indices.len() + (last - first) as usize / step >= MAX_ITEMS {
            return Err(bad_array(text, &format!("the limit is {MAX_ITEMS} items")));
        }
        indices.extend((first..=last).step_by(step));
    }
    indices.sort_unstable();
    indices.dedup();
    Ok((Some(indices), limit))
}

/// Where each line is, without its ending.
fn lines(text: &[u8], path: &Path) -> Result<Vec<Span>> {
    let (ending, name) = (if text.contains(&b'\n') { b'\n' } else { b'\r' }, path.display());
    let (mut spans, mut start) = (Vec::new(), 0);
    for whole in text.split_inclusive(|&byte| byte == ending) {
        let line = whole.strip_suffix(b"\n").unwrap_or(whole);
        let (line, number) = (line.strip_suffix(b"\r").unwrap_or(line), spans.len() + 1);
        ensure!(number <= MAX_ITEMS, "{name} is past the limit of {MAX_ITEMS} lines");
        ensure!(
            line.len() <= MAX_LINE_BYTES,
            "line {number} of {name} is past the limit of 127 KiB"
        );
        ensure!(
            !line.contains(&0),
            "line {number} of {name} has a NUL byte\nsave it as UTF-8, one item a line"
        );
        spans.push((start, start + line.len() as u32));
        start += whole.len() as u32;
    }
    Ok(spans)
}
