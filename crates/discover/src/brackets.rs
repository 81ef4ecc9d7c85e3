//! Slurm's bracketed lists of names: `/dev/nvidia[0-3]`, `gpu[01-04,07],big1`.

use anyhow::{Context, Result, ensure};

/// Longer than any host's name or device's path.
const MAX_NAME_BYTES: usize = 255;
const MAX_DIGITS: usize = 10;

/// The names in `list`, of which there may be at most `limit`.
pub fn expand(list: &str, limit: usize) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for pattern in patterns(list) {
        let (mut heads, mut rest) = (vec![String::new()], pattern);
        while let Some(Bracket { before, ranges, after }) = Bracket::first_in(rest)? {
            let count = ranges.iter().fold(0usize, |sum, it| sum.saturating_add(it.len()));
            ensure!(count.saturating_mul(heads.len()) <= limit, "it lists more than {limit}");
            let numbers: Vec<String> = ranges.iter().flat_map(Range::spelled).collect();
            let longer = |head| numbers.iter().map(move |number| format!("{head}{before}{number}"));
            (heads, rest) = (heads.iter().flat_map(longer).collect(), after);
            ensure_short(&heads, "")?;
        }
        ensure_short(&heads, rest)?;
        names.extend(heads.into_iter().map(|head| head + rest));
        ensure!(names.len() <= limit, "it lists more than {limit}");
    }
    Ok(names)
}

fn ensure_short(heads: &[String], tail: &str) -> Result<()> {
    let are_short = heads.iter().all(|head| head.len() + tail.len() <= MAX_NAME_BYTES);
    ensure!(are_short, "a name in it is longer than {MAX_NAME_BYTES} bytes");
    Ok(())
}

/// Whether `list` has `name`. A cluster's list is long, so it is not expanded.
pub fn contains(list: &str, name: &str) -> Result<bool> {
    patterns(list).try_fold(false, |found, pattern| Ok(matches(pattern, name)? || found))
}

/// Digits may follow a bracket, as in `n[1-2]0`, so each place where its number may end is kept.
fn matches(mut pattern: &str, name: &str) -> Result<bool> {
    let mut rests = Vec::from_iter((name.len() <= MAX_NAME_BYTES).then_some(name));
    while let Some(Bracket { before, ranges, after }) = Bracket::first_in(pattern)? {
        rests = (rests.iter().filter_map(|rest| rest.strip_prefix(before)))
            .flat_map(|rest| (1..=MAX_DIGITS).filter_map(|digits| rest.split_at_checked(digits)))
            .filter_map(|(digits, rest)| ranges.iter().any(|it| it.has(digits)).then_some(rest))
            .collect();
        rests.sort_unstable();
        rests.dedup();
        pattern = after;
    }
    Ok(rests.contains(&pattern))
}

/// Splits at the commas that are outside brackets.
fn patterns(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    let ends_one = move |c: char| {
        inside = c == '[' || inside && c != ']';
        c == ',' && !inside
    };
    list.split(ends_one).filter(|pattern| !pattern.is_empty())
}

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
        let range = |text| {
            Range::of(text)
                .with_context(|| format!("[{inside}] is not a list of ranges, as [0-3,6] is"))
        };
        Ok(Some(Self {
            before,
            ranges: inside.split(',').map(range).collect::<Result<_>>()?,
            after,
        }))
    }
}

struct Range {
    first: u32,
    last: u32,
    digits: usize,
}

impl Range {
    fn of(text: &str) -> Option<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let range =
            Self { first: first.parse().ok()?, last: last.parse().ok()?, digits: first.len() };
        (range.first <= range.last && range.digits <= MAX_DIGITS).then_some(range)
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

    fn has(&self, digits: &str) -> bool {
        let in_range = |number: &u32| (self.first..=self.last).contains(number);
        digits.parse().ok().filter(in_range).is_some_and(|number| self.spell(number) == digits)
    }
}

pub fn without_domain(host: &str) -> &str {
    host.split_once('.').map_or(host, |(name, _)| name)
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
