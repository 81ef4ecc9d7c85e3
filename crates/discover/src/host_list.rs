//! The one parser of Slurm's host list syntax, as in `gpu[01-04,07],big1`. `gres.conf` lists device
//! files the same way, as in `/dev/nvidia[0-3]`.
//!
//! A list is a series of patterns with commas between them. A pattern is text with any number of
//! bracketed sets of numbers, and stands for every combination of those numbers.

use anyhow::{Context, Result, ensure};

/// The limit on one expanded name, which is longer than any host name or device path.
const MAX_NAME_BYTES: usize = 255;
/// The limit on the digits of a number in brackets, leading zeros included.
const MAX_DIGITS: usize = 10;

/// Returns every name in `list`, in order. A list of more than `limit` names is an error.
pub fn expand(list: &str, limit: usize) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for pattern in patterns(list) {
        names.extend(expand_pattern(pattern, limit)?);
        ensure!(names.len() <= limit, "it lists more than {limit}");
    }
    Ok(names)
}

fn expand_pattern(pattern: &str, limit: usize) -> Result<Vec<String>> {
    // Each prefix is one way to spell the part of a host list pattern, such as `n[1-2]x[3-4]`, that
    // has been expanded so far.
    let mut prefixes = vec![String::new()];
    let mut rest = pattern;
    while let Some(Bracket { before, ranges, after }) = Bracket::first_in(rest)? {
        let count = ranges.iter().map(Range::len).fold(0, usize::saturating_add);
        ensure!(count.saturating_mul(prefixes.len()) <= limit, "it lists more than {limit}");
        let mut longer = Vec::new();
        for prefix in &prefixes {
            for number in ranges.iter().flat_map(Range::spelled) {
                longer.push(format!("{prefix}{before}{number}"));
            }
        }
        prefixes = longer;
        rest = after;
        ensure_short(&prefixes, "")?;
    }
    ensure_short(&prefixes, rest)?;
    Ok(prefixes.into_iter().map(|prefix| prefix + rest).collect())
}

/// Returns the first name in a Slurm host list, without expanding the others.
pub fn first(list: &str) -> Option<String> {
    let mut name = String::new();
    let mut rest = *patterns(list).first()?;
    while let Some(Bracket { before, ranges, after }) = Bracket::first_in(rest).ok()? {
        name += before;
        name += &ranges.first()?.spelled().next()?;
        rest = after;
    }
    Some(name + rest)
}

fn ensure_short(heads: &[String], tail: &str) -> Result<()> {
    let are_short = heads.iter().all(|head| head.len() + tail.len() <= MAX_NAME_BYTES);
    ensure!(are_short, "a name in it is longer than {MAX_NAME_BYTES} bytes");
    Ok(())
}

/// Whether `name` is one of the names in `list`. The list is not expanded, since it may name a
/// whole cluster. A malformed pattern is an error even if another pattern matches.
pub fn contains(list: &str, name: &str) -> Result<bool> {
    let mut is_found = false;
    for pattern in patterns(list) {
        is_found |= matches(pattern, name)?;
    }
    Ok(is_found)
}

/// Whether `list` has `host`, either under its full name or without its domain.
pub fn contains_host(list: &str, host: &str) -> Result<bool> {
    Ok(contains(list, host)? || contains(list, without_domain(host))?)
}

/// Whether one pattern of a host list, such as `gpu[01-04]`, includes `name`.
fn matches(mut pattern: &str, name: &str) -> Result<bool> {
    // In a host list pattern such as `n[1-2]0`, digits may follow a bracket, so the bracket's
    // number can end at several places in `name`. `remainders` has what is left of `name` after
    // each of those places.
    let mut remainders = if name.len() <= MAX_NAME_BYTES { vec![name] } else { Vec::new() };
    while let Some(Bracket { before, ranges, after }) = Bracket::first_in(pattern)? {
        let mut shorter = Vec::new();
        for text in remainders.iter().filter_map(|text| text.strip_prefix(before)) {
            for length in 1..=MAX_DIGITS {
                if let Some((digits, remainder)) = text.split_at_checked(length)
                    && ranges.iter().any(|range| range.has(digits))
                {
                    shorter.push(remainder);
                }
            }
        }
        shorter.sort_unstable();
        shorter.dedup();
        remainders = shorter;
        pattern = after;
    }
    Ok(remainders.contains(&pattern))
}

/// Splits a Slurm host list into its patterns, such as `gpu[01-04,07]`, at the commas that are
/// outside brackets.
fn patterns(list: &str) -> Vec<&str> {
    let mut patterns = Vec::new();
    let mut start = 0;
    let mut is_in_brackets = false;
    for (at, character) in list.char_indices() {
        match character {
            '[' => is_in_brackets = true,
            ']' => is_in_brackets = false,
            ',' if !is_in_brackets => {
                patterns.push(&list[start..at]);
                start = at + 1;
            }
            _ => {}
        }
    }
    patterns.push(&list[start..]);
    patterns.retain(|pattern| !pattern.is_empty());
    patterns
}

/// One bracketed set of numbers in a host list pattern such as `gpu[01-04]`, with the pattern's
/// text before and after it.
struct Bracket<'a> {
    before: &'a str,
    ranges: Vec<Range>,
    after: &'a str,
}

impl<'a> Bracket<'a> {
    fn first_in(pattern: &'a str) -> Result<Option<Self>> {
        let Some((before, rest)) = pattern.split_once('[') else {
            ensure!(!pattern.contains(']'), "a ] has no [");
            return Ok(None);
        };
        let (inside, after) = rest.split_once(']').context("a [ has no ]")?;
        let ranges = inside.split(',').map(Range::parse).collect::<Option<_>>();
        let ranges =
            ranges.with_context(|| format!("[{inside}] is not a list of ranges, as [0-3,6] is"))?;
        Ok(Some(Self { before, ranges, after }))
    }
}

/// A range of numbers within brackets, such as `08-10`, or a single number.
struct Range {
    first: u32,
    last: u32,
    /// The width to which the range's numbers are padded with zeros.
    digits: usize,
}

impl Range {
    fn parse(text: &str) -> Option<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let range =
            Self { first: first.parse().ok()?, last: last.parse().ok()?, digits: first.len() };
        if range.first <= range.last && range.digits <= MAX_DIGITS { Some(range) } else { None }
    }

    fn len(&self) -> usize {
        (self.last - self.first) as usize + 1
    }

    fn spell(&self, number: u32) -> String {
        format!("{number:00$}", self.digits)
    }

    fn spelled(&self) -> impl Iterator<Item = String> {
        (self.first..=self.last).map(|number| self.spell(number))
    }

    /// Whether `digits` is one of the range's numbers, padded exactly as the range pads them.
    fn has(&self, digits: &str) -> bool {
        let Ok(number) = digits.parse() else { return false };
        (self.first..=self.last).contains(&number) && self.spell(number) == digits
    }
}

/// Returns the part of a host name before the first dot.
pub fn without_domain(host: &str) -> &str {
    host.split_once('.').map_or(host, |(name, _)| name)
}

/// Whether two names are of one host: they are equal, or differ only in that one lacks the domain.
pub fn is_same_host(first: &str, second: &str) -> bool {
    first == second || without_domain(first) == second || first == without_domain(second)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_contains_just_what_it_expands_to() {
        let list = "r[1-2]n[08-10,3],big";
        let names = expand(list, 9).unwrap();
        assert_eq!(names.join(" "), "r1n08 r1n09 r1n10 r1n3 r2n08 r2n09 r2n10 r2n3 big");
        assert!(names.iter().all(|name| contains(list, name).unwrap()));
        for other in ["r1n8", "r1n03", "r3n08", "r1n", "r1n08x", "bigger", ""] {
            assert!(!contains(list, other).unwrap(), "{other}");
        }
    }

    #[test]
    fn the_first_name_keeps_its_padding_and_its_suffix() {
        for (list, expected) in [
            ("a", "a"),
            ("a-1,b[1-2]", "a-1"),
            ("gpu-[007-012,020],b", "gpu-007"),
            ("r[1,3]n[04-05].ib,x[1-2]", "r1n04.ib"),
        ] {
            assert_eq!(first(list).as_deref(), Some(expected));
        }
        assert_eq!(first("a[1"), None);
    }

    #[test]
    fn digits_may_follow_a_bracket() {
        let list = "n[1-2]0,r[9-10][01-02]";
        assert_eq!(expand(list, 9).unwrap(), ["n10", "n20", "r901", "r902", "r1001", "r1002"]);
        assert!(expand(list, 9).unwrap().iter().all(|name| contains(list, name).unwrap()));
        assert!(["n1", "n30", "r91", "r1003"].iter().all(|name| !contains(list, name).unwrap()));
    }

    #[test]
    fn overlong_numbers_and_names_are_refused() {
        let wide = format!("n[{}1]", "0".repeat(70_000));
        assert!(expand(&wide, 9).is_err() && contains(&wide, "n1").is_err());
        let long = format!("/[0-1023]{}", "[1]".repeat(5_000));
        assert!(expand(&long, 1024).unwrap_err().to_string().contains("longer than 255"));
    }

    #[test]
    fn malformed_and_huge_lists_are_refused() {
        for list in ["a[1", "a1]", "a[]", "a[3-1]", "a[x]", "a[0-4000000000]", "a[0-3]b[0-3]"] {
            assert!(expand(list, 9).is_err(), "{list}");
        }
    }
}
