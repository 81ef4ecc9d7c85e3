//! Parses `--multi-prog` files. Each line has a list of ranks, a program and its arguments.

use std::ffi::OsString;

use steprun_discover::input::check_utf8;
use steprun_plan::message::{Refusal, counted, ranges};

/// A parsed `--multi-prog` file, which has a command for every rank.
pub struct MultiProg {
    /// The command of each line of the `--multi-prog` file, without the list of ranks.
    lines: Vec<Vec<Piece>>,
    /// For each rank: the index of its command in `lines`, and the rank's position in that line's
    /// list of ranks.
    by_rank: Vec<(usize, usize)>,
}

/// One element of a line of a `--multi-prog` file, after quotes and backslashes have been removed.
#[derive(Clone, Copy, PartialEq)]
enum Piece {
    Char(char),
    /// `%t`, which stands for the task's rank.
    Rank,
    /// `%o`, which stands for the rank's position in the list of ranks on its line of the
    /// `--multi-prog` file.
    Offset,
    EndOfWord,
}

fn bad_line(file: &str, number: usize, cause: String) -> Refusal {
    Refusal::cannot_start(format!("{file}, line {number}: {cause}"))
}

impl MultiProg {
    /// Parses the `text` of the file named `file`. Each of the step's `tasks` ranks must have
    /// exactly one line.
    pub fn parse(file: &str, text: &str, tasks: usize) -> Result<Self, Refusal> {
        let mut lines = Vec::new();
        let mut by_rank = vec![None; tasks];
        let mut has_line_for_rest = false;
        let mut unread = (1..).zip(text.lines().map(str::trim_ascii_end));
        while let Some((number, line)) = unread.next() {
            let words = split_words(line, unread.by_ref().map(|(_, next)| next))
                .map_err(|cause| bad_line(file, number, cause))?;
            let Some(end) = words.iter().position(|&piece| piece == Piece::EndOfWord) else {
                continue;
            };
            let ranks = filled(&words[..end], "%t", "%o");
            let command = &words[end + 1..];
            if command.is_empty() {
                return Err(bad_line(file, number, "there is no program".into())
                    .remedy("write the ranks, then the program: 0-3 ./worker"));
            }
            if has_line_for_rest {
                return Err(bad_line(file, number, "it follows the line for *".into())
                    .remedy("put the line for * last"));
            }
            has_line_for_rest = ranks == "*";
            assign(&ranks, lines.len(), &mut by_rank)
                .map_err(|cause| bad_line(file, number, cause))?;
            lines.push(command.to_vec());
        }
        let missing = ranges((0..tasks).filter(|&rank| by_rank[rank].is_none()));
        if !missing.is_empty() {
            return Err(Refusal::cannot_start(format!("{file} has no program for rank {missing}"))
                .remedy("add a line for each, or a last line that starts with *"));
        }
        Ok(Self { lines, by_rank: by_rank.into_iter().flatten().collect() })
    }

    /// Returns the command of `rank`, with `%t` and `%o` filled in.
    pub fn command(&self, rank: usize) -> Vec<OsString> {
        let (line, offset) = self.by_rank[rank];
        let rank = rank.to_string();
        let offset = offset.to_string();
        let words = self.lines[line].split_inclusive(|&piece| piece == Piece::EndOfWord);
        words.map(|word| filled(word, &rank, &offset).into()).collect()
    }
}

/// Gives the command with index `line` to the ranks in `list`. The list `*` means every rank that has
/// no command yet.
fn assign(list: &str, line: usize, by_rank: &mut [Option<(usize, usize)>]) -> Result<(), String> {
    if list == "*" {
        for (offset, slot) in by_rank.iter_mut().filter(|slot| slot.is_none()).enumerate() {
            *slot = Some((line, offset));
        }
        return Ok(());
    }
    let tasks = by_rank.len();
    let mut offset = 0;
    for entry in list.split(',') {
        let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
        let ranks = match (first.parse::<usize>(), last.parse::<usize>()) {
            (Ok(first), Ok(last)) if first <= last => first..=last,
            _ => {
                return Err(format!(
                    "\"{list}\" is not a list of ranks such as 0,2-5, with no spaces"
                ));
            }
        };
        for rank in ranks {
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

/// Splits a line into words as a shell does, but expands nothing. A backslash at the end of `line`
/// continues it with the next line from `more`.
fn split_words<'a>(
    line: &'a str,
    mut more: impl Iterator<Item = &'a str>,
) -> Result<Vec<Piece>, String> {
    const MAX_PIECES: usize = 1 << 20;
    let mut pieces = Vec::new();
    let mut in_word = false;
    let mut quote = None;
    let mut chars = line.chars().peekable();
    while let Some(c) = chars.next() {
        let piece = match (c, quote, chars.peek().copied()) {
            ('\\', _, None) => {
                chars = more.next().unwrap_or_default().chars().peekable();
                continue;
            }
            ('#', None, _) if !in_word => break,
            (' ' | '\t', None, _) => {
                if in_word {
                    pieces.push(Piece::EndOfWord);
                }
                in_word = false;
                continue;
            }
            ('\'' | '"', _, _) if quote.is_none_or(|open| open == c) => {
                quote = if quote.is_some() { None } else { Some(c) };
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
    if in_word {
        pieces.push(Piece::EndOfWord);
    }
    check_utf8(&filled(&pieces, "", ""))?;
    Ok(pieces)
}

/// Joins the pieces of a `--multi-prog` line into text, with `rank` for `%t` and `offset` for `%o`.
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
