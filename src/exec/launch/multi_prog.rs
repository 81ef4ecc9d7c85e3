//! `--multi-prog` files: a list of ranks, a program and its arguments on each line.

use std::ffi::OsString;

use steprun_discover::input::check_utf8;
use steprun_plan::message::{Refusal, counted, ranges};

pub struct MultiProg {
    lines: Vec<Vec<Piece>>,
    /// For each rank: its line, and its place among that line's ranks.
    by_rank: Vec<(usize, usize)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Piece {
    Char(char),
    /// `%t`
    Rank,
    /// `%o`
    Offset,
    EndOfWord,
}

impl MultiProg {
    /// Each of the `tasks` ranks must have exactly one line.
    pub fn parse(file: &str, text: &str, tasks: usize) -> Result<Self, Refusal> {
        let mut lines = Vec::new();
        let mut by_rank = vec![None; tasks];
        let mut closed = false;
        let mut unread = (1..).zip(text.lines().map(str::trim_ascii_end));
        while let Some((number, line)) = unread.next() {
            let fault =
                |cause: String| Refusal::cannot_start(format!("{file}, line {number}: {cause}"));
            let words = split_words(line, unread.by_ref().map(|(_, next)| next)).map_err(fault)?;
            let Some(end) = words.iter().position(|&it| it == Piece::EndOfWord) else { continue };
            let (ranks, command) = (filled(&words[..end], "%t", "%o"), &words[end + 1..]);
            if command.is_empty() {
                return Err(fault("there is no program".into())
                    .remedy("write the ranks, then the program: 0-3 ./worker"));
            }
            if closed {
                return Err(
                    fault("it follows the line for *".into()).remedy("put the line for * last")
                );
            }
            closed = ranks == "*";
            assign(&ranks, lines.len(), &mut by_rank).map_err(fault)?;
            lines.push(command.to_vec());
        }
        let missing = ranges((0..tasks).filter(|&rank| by_rank[rank].is_none()));
        if !missing.is_empty() {
            return Err(Refusal::cannot_start(format!("{file} has no program for rank {missing}"))
                .remedy("add a line for each, or a last line that starts with *"));
        }
        Ok(Self { lines, by_rank: by_rank.into_iter().flatten().collect() })
    }

    /// The command of `rank`, with `%t` and `%o` filled in.
    pub fn command(&self, rank: usize) -> Vec<OsString> {
        let (line, offset) = self.by_rank[rank];
        let (rank, offset) = (rank.to_string(), offset.to_string());
        let words = self.lines[line].split_inclusive(|&piece| piece == Piece::EndOfWord);
        words.map(|word| filled(word, &rank, &offset).into()).collect()
    }
}

fn assign(list: &str, line: usize, by_rank: &mut [Option<(usize, usize)>]) -> Result<(), String> {
    if list == "*" {
        let rest = by_rank.iter_mut().filter(|slot| slot.is_none());
        rest.enumerate().for_each(|(offset, slot)| *slot = Some((line, offset)));
        return Ok(());
    }
    let (tasks, mut offset) = (by_rank.len(), 0);
    for entry in list.split(',') {
        let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
        let ranks = first
            .parse::<usize>()
            .ok()
            .zip(last.parse().ok())
            .filter(|(first, last)| first <= last);
        let (first, last) = ranks.ok_or_else(|| {
            format!("\"{list}\" is not a list of ranks such as 0,2-5, with no spaces")
        })?;
        for rank in first..=last {
            let slot = by_rank.get_mut(rank).ok_or_else(|| {
                format!("there is no rank {rank} in a step of {}; set -n", counted(tasks, "task"))
            })?;
            if slot.replace((line, offset)).is_some() {
                return Err(format!("rank {rank} already has a program"));
            }
            offset += 1;
        }
    }
    Ok(())
}

/// Splits at blanks as a shell does, and expands nothing. A backslash at the end continues `line`
/// with the next of `more`.
fn split_words<'a>(
    line: &'a str,
    mut more: impl Iterator<Item = &'a str>,
) -> Result<Vec<Piece>, String> {
    const MAX_PIECES: usize = 1 << 20;
    let (mut pieces, mut in_word, mut quote) = (Vec::new(), false, None);
    let mut chars = line.chars().peekable();
    while let Some(c) = chars.next() {
        let piece = match (c, quote, chars.peek().copied()) {
            ('\\', _, None) => {
                chars = more.next().unwrap_or_default().chars().peekable();
                continue;
            }
            ('#', None, _) if !in_word => break,
            (' ' | '\t', None, _) => {
                pieces.extend(std::mem::take(&mut in_word).then_some(Piece::EndOfWord));
                continue;
            }
            ('\'' | '"', _, _) if quote.is_none_or(|open| open == c) => {
                quote = quote.xor(Some(c));
                None
            }
            ('\\', None, _) | ('\\', Some('"'), Some('"' | '\\' | '$' | '`')) => {
                chars.next().map(Piece::Char)
            }
            ('%', None | Some('"'), Some('t')) => chars.next().and(Some(Piece::Rank)),
            ('%', None | Some('"'), Some('o')) => chars.next().and(Some(Piece::Offset)),
            _ => Some(Piece::Char(c)),
        };
        in_word = true;
        pieces.extend(piece);
        if pieces.len() > MAX_PIECES {
            return Err("it is longer than 1 MiB".into());
        }
    }
    if let Some(open) = quote {
        return Err(format!("a {open} is never closed"));
    }
    pieces.extend(in_word.then_some(Piece::EndOfWord));
    check_utf8(&filled(&pieces, "", ""))?;
    Ok(pieces)
}

fn filled(pieces: &[Piece], rank: &str, offset: &str) -> String {
    let mut text = String::new();
    for piece in pieces {
        match *piece {
            Piece::Char(c) => text.push(c),
            Piece::Rank => text += rank,
            Piece::Offset => text += offset,
            Piece::EndOfWord => {}
        }
    }
    text
}
