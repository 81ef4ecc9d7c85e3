//! Slurm's compressed lists. None is expanded, so a huge range costs nothing.

use crate::allocation::variables::{number, positive};

/// Whether a list such as `gpu[01-04,09],r[1-2]n[1-8]` has `host`.
pub fn has_host(list: &str, host: &str) -> bool {
    let mut in_brackets = false;
    let mut patterns = list.split(|c| {
        in_brackets = c == '[' || in_brackets && c != ']';
        c == ',' && !in_brackets
    });
    patterns.any(|pattern| matches(pattern, host))
}

fn matches(pattern: &str, host: &str) -> bool {
    // Each place in `host` that the pattern so far can end at.
    let mut rests = vec![host];
    for piece in pattern.split_inclusive(']') {
        let (literal, ranges) = piece.split_once('[').unwrap_or((piece, ""));
        rests = rests.into_iter().filter_map(|rest| rest.strip_prefix(literal)).collect();
        if let Some(ranges) = ranges.strip_suffix(']') {
            rests = rests.into_iter().flat_map(|rest| after_number_in(ranges, rest)).collect();
            rests.sort_unstable();
            rests.dedup();
        }
    }
    rests.contains(&"")
}

fn after_number_in<'a>(ranges: &str, text: &'a str) -> impl Iterator<Item = &'a str> {
    let digits = text.bytes().take_while(u8::is_ascii_digit).count();
    let splits = (1..=digits).map(|length| text.split_at(length));
    splits.filter(|(digits, _)| ranges.split(',').any(|it| in_range(it, digits))).map(|it| it.1)
}

/// `08-10` pads to the width of its first number.
fn in_range(range: &str, digits: &str) -> bool {
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let (Ok(low), Ok(high), Ok(number)) = (first.parse::<u64>(), last.parse(), digits.parse())
    else {
        return false;
    };
    (low..=high).contains(&number)
        && format!("{number:0width$}", width = first.len().min(32)) == digits
}

/// `2(x3),1`: a count for each of the job's nodes.
pub struct PerNode(Vec<(usize, usize)>);

impl PerNode {
    pub fn parse(text: &str) -> Result<Self, String> {
        let run = |run: &str| match run.strip_suffix(')').and_then(|run| run.split_once("(x")) {
            Some((count, nodes)) => Ok((number(count)?, positive(nodes)?)),
            None => Ok((number(run)?, 1)),
        };
        text.split(',').map(run).collect::<Result<_, _>>().map(Self)
    }

    pub fn on(&self, node: usize) -> Option<usize> {
        let mut passed = 0;
        self.0.iter().find_map(|&(count, nodes)| {
            passed += nodes;
            (node < passed).then_some(count)
        })
    }

    pub fn total(&self) -> usize {
        self.0.iter().fold(0, |total, (count, nodes)| total.saturating_add(count * nodes))
    }
}

/// The `2` of `cpu=2,gres/gpu=1`, or of the older `cpu:2`.
pub fn cpus_in_tres(list: &str) -> Option<String> {
    let count =
        list.split(',').find_map(|entry| entry.strip_prefix("cpu")?.strip_prefix(['=', ':']));
    count.map(str::to_owned)
}

/// `gres/gpu:a100=1`, or the older `gres:gpu:a100:1`, as `--gpus-per-task` has it: `a100:1`.
pub fn gpus_in_tres(list: &str) -> Option<String> {
    let gpus: Vec<_> =
        list.split(',').filter_map(after_gpu).map(|it| it.replace('=', ":")).collect();
    (!gpus.is_empty()).then(|| gpus.join(","))
}

/// The `closest` of `gres/gpu:closest+gres/nic:none`.
pub fn gpu_binding_in_tres(list: &str) -> Option<String> {
    list.split('+').find_map(after_gpu).map(str::to_owned)
}

fn after_gpu(entry: &str) -> Option<&str> {
    let name = entry.strip_prefix("gres/").or(entry.strip_prefix("gres:")).unwrap_or(entry);
    name.strip_prefix("gpu")?.strip_prefix(['=', ':'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_a_host_without_expanding_the_list() {
        let list = "login,gpu[08-10,012],r[1-2]n[1-12]-ib,big[0-4000000000]";
        for host in ["login", "gpu08", "gpu10", "gpu012", "r2n11-ib", "big3999999999"] {
            assert!(has_host(list, host), "{host}");
        }
        for host in ["", "login1", "gpu8", "gpu11", "gpu12", "r3n1-ib", "r1n1", "big01", "012"] {
            assert!(!has_host(list, host), "{host}");
        }
        assert!(has_host("n[1-2][10-11]", "n211"));
    }

    #[test]
    fn reads_a_count_for_each_node() {
        let counts = PerNode::parse("2(x3),1").unwrap();
        assert_eq!([0, 2, 3, 4].map(|node| counts.on(node)), [Some(2), Some(2), Some(1), None]);
        assert_eq!(counts.total(), 7);
        assert!(["2(x3", "2(x0)", "2,,1", "-1"].iter().all(|bad| PerNode::parse(bad).is_err()));
    }

    #[test]
    fn reads_both_spellings_of_tres() {
        for list in ["cpu=2,gres/gpu:a100=1,license/x=1", "gres:gpu:a100:1,cpu:2"] {
            assert_eq!(cpus_in_tres(list).as_deref(), Some("2"));
            assert_eq!(gpus_in_tres(list).as_deref(), Some("a100:1"));
        }
        assert_eq!(gpus_in_tres("gres/gpumem=4"), None);
    }
}
