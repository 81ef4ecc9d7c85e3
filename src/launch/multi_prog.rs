//! `--multi-prog` files: a list of ranks, a program and its arguments on each line.

use std::ffi::OsString;

use crate::input::check_utf8;
use crate::message::{Refusal, counted, ranges};

pub struct MultiProg {
    lines: Vec<Vec<Word>>,
    /// For each rank: its line, and its place among that line's ranks.
    by_rank: Vec<(usize, usize)>,
}

/// Characters, and whether each was quoted.
type Word = Vec<(char, bool)>;

impl MultiProg {
    /// Each of the `tasks` ranks must have exactly one line.
    pub fn parse(file: &str, text: &str, tasks: usize) -> Result<Self, Refusal> {
        let mut lines = Vec::new();
        let mut by_rank = vec![None; tasks];
        let mut closed = false;
        for (number, line) in joined_lines(text) {
            let fault = |cause: String| Refusal::new(format!("{file}, line {number}: {cause}"));
            let words = split_words(&line).map_err(fault)?;
            let Some((ranks, command)) = words.split_first() else { continue };
            if command.is_empty() {
                return Err(fault("there is no program".into())
                    .remedy("write the ranks, then the program: 0-3 ./worker"));
            }
            if closed {
                return Err(
                    fault("it follows the line for *".into()).remedy("put the line for * last")
                );
            }
            let ranks: String = ranks.iter().map(|(c, _)| c).collect();
            closed = ranks == "*";
            assign(&ranks, lines.len(), &mut by_rank).map_err(fault)?;
            lines.push(command.to_vec());
        }
        let missing = ranges((0..tasks).filter(|&rank| by_rank[rank].is_none()));
        if !missing.is_empty() {
            return Err(Refusal::new(format!("{file} has no program for rank {missing}"))
                .remedy("add a line for each, or a last line that starts with *"));
        }
        Ok(Self { lines, by_rank: by_rank.into_iter().flatten().collect() })
    }

    /// The command of `rank`, with `%t` and `%o` filled in.
    pub fn command(&self, rank: usize) -> Vec<OsString> {
        let (line, offset) = self.by_rank[rank];
        let fill = |word: &Word| {
            let (mut text, mut rest) = (String::new(), word.as_slice());
            while let Some(&(first, _)) = rest.first() {
                let (piece, used) = match rest {
                    [('%', false), ('t', false), ..] => (rank.to_string(), 2),
                    [('%', false), ('o', false), ..] => (offset.to_string(), 2),
                    _ => (first.to_string(), 1),
                };
                text += &piece;
                rest = &rest[used..];
            }
            OsString::from(text)
        };
        self.lines[line].iter().map(fill).collect()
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

/// Lines with their numbers. One that ends in a backslash goes on in the next.
fn joined_lines(text: &str) -> impl Iterator<Item = (usize, String)> {
    let mut lines = (1..).zip(text.lines().map(str::trim_end));
    std::iter::from_fn(move || {
        let (number, mut line) = lines.find(|(_, line)| !line.trim_start().starts_with('#'))?;
        let mut joined = String::new();
        while (line.len() - line.trim_end_matches('\\').len()) % 2 == 1 {
            joined += &line[..line.len() - 1];
            line = lines.next().map_or("", |(_, next)| next);
        }
        Some((number, joined + line))
    })
}

/// Splits at blanks, minding quotes and backslashes. Nothing is expanded.
fn split_words(line: &str) -> Result<Vec<Word>, String> {
    const MAX_LINE_BYTES: usize = 1 << 20;
    if line.len() > MAX_LINE_BYTES {
        return Err("it is longer than 1 MiB".into());
    }
    let (mut words, mut word, mut quote) = (Vec::new(), None::<Word>, None);
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        match (c, quote) {
            (_, Some(open)) if c == open => quote = None,
            ('\\', None) => word.get_or_insert_default().extend(chars.next().map(|c| (c, true))),
            ('\'' | '"', None) => (quote, word) = (Some(c), word.or(Some(Word::new()))),
            ('#', None) if word.is_none() => break,
            (_, None) if c.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push((c, quote == Some('\''))),
        }
    }
    if let Some(open) = quote {
        return Err(format!("a {open} is never closed"));
    }
    words.extend(word);
    check_utf8(&words.iter().flatten().map(|(c, _)| c).collect::<String>())?;
    Ok(words)
}
