//! The numbers and keywords that several flags share.

/// A whole number from 0 to `limit`, with srun's optional `k` for 1,024.
pub fn number(text: &str, noun: &str, limit: usize) -> Result<usize, String> {
    let (digits, factor) = text.strip_suffix(['k', 'K']).map_or((text, 1), |rest| (rest, 1024));
    if !is_decimal(digits) {
        return Err(format!("\"{text}\" is not a number of {noun}"));
    }
    let number = digits.parse::<usize>().ok().and_then(|number| number.checked_mul(factor));
    number.filter(|&number| number <= limit).ok_or_else(|| format!("the limit is {limit} {noun}"))
}

/// The same, from 1.
pub fn count(text: &str, noun: &str, limit: usize) -> Result<usize, String> {
    match number(text, noun, limit)? {
        0 => Err(format!("the number of {noun} must be at least 1")),
        count => Ok(count),
    }
}

pub fn node_count(text: &str) -> Result<usize, String> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    let nodes = |text| count(text, "nodes", crate::limits::MAX_TASKS);
    if nodes(least)? != nodes(most)? {
        return Err("a step needs an exact number of nodes, not a range".into());
    }
    nodes(least)
}

pub fn is_decimal(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The value of a `--*-bind` flag: modifiers on either side of `TYPE[:ARGUMENT]`.
pub struct Binding<'a> {
    pub verbose: bool,
    pub prefer: bool,
    /// In lower case. Empty when there are only modifiers.
    pub kind: String,
    pub argument: Option<&'a str>,
}

impl<'a> Binding<'a> {
    pub fn split(text: &'a str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("the binding is empty".into());
        }
        let mut binding =
            Self { verbose: false, prefer: false, kind: String::new(), argument: None };
        let mut rest = text;
        loop {
            let (first, after) = rest.split_once(',').unwrap_or((rest, ""));
            let (before, last) = rest.rsplit_once(',').unwrap_or(("", rest));
            rest = match () {
                () if binding.take_modifier(first) => after,
                () if binding.take_modifier(last) => before,
                () => break,
            };
        }
        let mut parts = rest.splitn(2, [':', '=']);
        binding.kind = parts.next().unwrap_or_default().trim().to_ascii_lowercase();
        binding.argument = parts.next();
        Ok(binding)
    }

    fn take_modifier(&mut self, word: &str) -> bool {
        let is = |names: [&str; 2]| names.iter().any(|name| word.trim().eq_ignore_ascii_case(name));
        match () {
            () if is(["v", "verbose"]) => self.verbose = true,
            () if is(["q", "quiet"]) => self.verbose = false,
            () if is(["p", "prefer"]) => self.prefer = true,
            () => return false,
        }
        true
    }
}
