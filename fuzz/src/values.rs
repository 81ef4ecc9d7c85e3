//! Fuzzes the parsers for CPU lists and masks, amounts of memory, and time limits. Each result is
//! compared with a simpler parser's.

use steprun::spec::TimeLimit;
use steprun_plan::limits::MAX_CPUS;
use steprun_plan::units::{Bytes, CpuSet};

pub fn cpus(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(set) = text.parse::<CpuSet>() {
        let mut listed = vec![false; MAX_CPUS];
        for entry in text.trim().split_terminator(',') {
            let ends: Vec<usize> =
                entry.split('-').map(|end| end.trim().parse().unwrap()).collect();
            listed[ends[0]..=ends[ends.len() - 1]].fill(true);
        }
        assert!(set.iter().all(|cpu| listed[cpu]));
        assert_eq!(set.len(), listed.iter().filter(|&&is_listed| is_listed).count());
        reads_back(&set);
    }
    if let Ok(set) = CpuSet::from_mask(&text) {
        let digits = text.to_lowercase().replace("0x", "");
        assert_eq!(set.to_mask().trim_start_matches('0'), digits.trim_start_matches('0'));
        reads_back(&set);
    }
}

/// Checks that a CPU set survives a round trip through both a list and a mask.
fn reads_back(set: &CpuSet) {
    assert_eq!(set.to_string().parse().as_ref(), Ok(set));
    assert_eq!(CpuSet::from_mask(&set.to_mask()).as_ref(), Ok(set));
}

pub fn memory(input: &[u8]) {
    let text = String::from_utf8_lossy(input).to_ascii_uppercase();
    let Ok(amount) = String::from_utf8_lossy(input).parse::<Bytes>() else { return };
    let count: u128 =
        text.matches(|c: char| c.is_ascii_digit()).collect::<String>().parse().unwrap();
    let unit = text.chars().find_map(|c| "BKMGT".find(c)).unwrap_or(2);
    assert_eq!(u128::from(amount.0), count << (10 * unit));
    assert_eq!(amount.to_string().parse(), Ok(amount));
    assert!(amount.rounded().ends_with(['K', 'M', 'G', 'T']));
}

pub fn time(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let Ok(TimeLimit(Some(limit))) = text.parse() else { return };
    if text.contains(char::is_alphabetic) {
        return check_time_with_units(&text, limit.as_secs());
    }
    let (days, clock) = text.split_once('-').map_or((None, &*text), |it| (Some(it.0), it.1));
    let fields: Vec<u64> =
        days.into_iter().chain(clock.split(':')).map(|it| it.parse().unwrap()).collect();
    let [days, hours, minutes, seconds] = match (days, &fields[..]) {
        (None, &[minutes]) => [0, 0, minutes, 0],
        (None, &[minutes, seconds]) => [0, 0, minutes, seconds],
        (None, &[hours, minutes, seconds]) => [0, hours, minutes, seconds],
        (Some(_), [_, _] | [_, _, _] | [_, _, _, _]) => {
            std::array::from_fn(|at| fields.get(at).copied().unwrap_or(0))
        }
        _ => panic!("{text:?} is in none of srun's forms"),
    };
    assert_eq!(limit.as_secs(), ((days * 24 + hours) * 60 + minutes) * 60 + seconds);
}

/// Checks the range of a time such as `1h30m`, and the value of one that has a single unit.
fn check_time_with_units(text: &str, seconds: u64) {
    assert!((1..=u64::from(u32::MAX)).contains(&seconds));
    for (unit, seconds_in_unit) in [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400)] {
        if let Some(count) = text.to_ascii_lowercase().strip_suffix(unit)
            && let Ok(count) = count.parse::<u64>()
        {
            assert_eq!(seconds, count * seconds_in_unit);
        }
    }
}
