//! Stores, parses and prints sets of CPUs, in the kernel's CPU numbers and in its list notation,
//! such as `0-3,8`.

use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub, SubAssign};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, de};

use crate::limits::MAX_CPUS;
use crate::message::ranges;

const WORD_BITS: usize = u64::BITS as usize;

/// A set of CPU numbers. It is stored as a bitmap with no trailing zero word, so that equal sets
/// compare equal.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(into = "String")]
pub struct CpuSet {
    words: Vec<u64>,
}

impl CpuSet {
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns the set for a bitmap in the layout that `sched_getaffinity` fills in.
    pub fn from_words(mut words: Vec<u64>) -> Self {
        words.truncate(words.iter().rposition(|&word| word != 0).map_or(0, |last| last + 1));
        Self { words }
    }

    /// Returns the set as a bitmap in the layout that `sched_setaffinity` takes.
    pub fn words(&self) -> &[u64] {
        &self.words
    }

    /// Parses a CPU mask: hexadecimal digits, the most significant first, with or without `0x`.
    pub fn from_mask(text: &str) -> Result<Self, String> {
        let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
        if digits.is_empty() || !digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(format!("\"{text}\" is not a hexadecimal mask"));
        }
        let digits = digits.trim_start_matches('0');
        if digits.len() * 4 > MAX_CPUS {
            return Err(format!("a mask may have at most {MAX_CPUS} bits"));
        }
        let mut words = vec![0; digits.len().div_ceil(16)];
        for (place, digit) in digits.chars().rev().filter_map(|c| c.to_digit(16)).enumerate() {
            words[place / 16] |= u64::from(digit) << (place % 16 * 4);
        }
        Ok(Self { words })
    }

    /// Returns the set as a hexadecimal CPU mask, with no `0x`.
    pub fn to_mask(&self) -> String {
        let mut words = self.words.iter().rev();
        let first = format!("{:x}", words.next().unwrap_or(&0));
        words.fold(first, |mask, word| mask + &format!("{word:016x}"))
    }

    pub fn insert(&mut self, cpu: usize) {
        if self.words.len() <= cpu / WORD_BITS {
            self.words.resize(cpu / WORD_BITS + 1, 0);
        }
        self.words[cpu / WORD_BITS] |= 1 << (cpu % WORD_BITS);
    }

    pub fn contains(&self, cpu: usize) -> bool {
        self.word(cpu / WORD_BITS) >> (cpu % WORD_BITS) & 1 == 1
    }

    pub fn len(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    pub fn first(&self) -> Option<usize> {
        self.iter().next()
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> + '_ {
        self.words.iter().enumerate().flat_map(|(index, &word)| {
            let mut rest = word;
            std::iter::from_fn(move || {
                if rest == 0 {
                    return None;
                }
                let bit = rest.trailing_zeros() as usize;
                rest &= rest - 1;
                Some(index * WORD_BITS + bit)
            })
        })
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.words.iter().zip(&other.words).any(|(ours, theirs)| ours & theirs != 0)
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.words.iter().enumerate().all(|(index, word)| word & !other.word(index) == 0)
    }

    fn word(&self, index: usize) -> u64 {
        self.words.get(index).copied().unwrap_or(0)
    }

    fn combined(&self, other: &Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        let indices = 0..self.words.len().max(other.words.len());
        Self::from_words(indices.map(|at| operation(self.word(at), other.word(at))).collect())
    }
}

impl BitAnd for &CpuSet {
    type Output = CpuSet;
    fn bitand(self, other: Self) -> CpuSet {
        self.combined(other, |ours, theirs| ours & theirs)
    }
}

impl BitOr for &CpuSet {
    type Output = CpuSet;
    fn bitor(self, other: Self) -> CpuSet {
        self.combined(other, |ours, theirs| ours | theirs)
    }
}

impl Sub for &CpuSet {
    type Output = CpuSet;
    fn sub(self, other: Self) -> CpuSet {
        self.combined(other, |ours, theirs| ours & !theirs)
    }
}

impl BitOrAssign<&CpuSet> for CpuSet {
    fn bitor_assign(&mut self, other: &CpuSet) {
        self.words.resize(self.words.len().max(other.words.len()), 0);
        for (ours, theirs) in self.words.iter_mut().zip(&other.words) {
            *ours |= theirs;
        }
    }
}

impl SubAssign<&CpuSet> for CpuSet {
    fn sub_assign(&mut self, other: &CpuSet) {
        *self = &*self - other;
    }
}

impl Extend<usize> for CpuSet {
    fn extend<I: IntoIterator<Item = usize>>(&mut self, cpus: I) {
        for cpu in cpus {
            self.insert(cpu);
        }
    }
}

impl FromIterator<usize> for CpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        let mut set = Self::new();
        set.extend(cpus);
        set
    }
}

/// Collects many CPU sets into their union.
impl<'a> FromIterator<&'a CpuSet> for CpuSet {
    fn from_iter<I: IntoIterator<Item = &'a CpuSet>>(sets: I) -> Self {
        let mut union = Self::new();
        for set in sets {
            union |= set;
        }
        union
    }
}

/// Parses the kernel's list notation for CPUs, such as `0-3,8-11`.
impl FromStr for CpuSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut words = Vec::new();
        if text.trim().is_empty() {
            return Ok(Self::new());
        }
        for entry in text.split(',') {
            let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
            let (Ok(first), Ok(last)) =
                (first.trim().parse::<usize>(), last.trim().parse::<usize>())
            else {
                return Err(format!("\"{entry}\" is not a CPU or a range; write as in 0-3,8-11"));
            };
            if first > last {
                return Err(format!("the range {entry} runs backwards; write {last}-{first}"));
            }
            if last >= MAX_CPUS {
                return Err(format!("CPU {last} is past the limit of {MAX_CPUS} CPUs"));
            }
            words.resize(words.len().max(last / WORD_BITS + 1), 0);
            // The range's bits are set a word at a time, so that a file full of wide ranges parses
            // quickly.
            for (index, word) in words.iter_mut().enumerate().take(last / WORD_BITS + 1) {
                let base = index * WORD_BITS;
                let from_first = u64::MAX.unbounded_shl(first.saturating_sub(base) as u32);
                *word |= from_first & u64::MAX >> (base + WORD_BITS - 1).saturating_sub(last);
            }
        }
        Ok(Self { words })
    }
}

impl<'de> Deserialize<'de> for CpuSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct CpuListVisitor;
        impl de::Visitor<'_> for CpuListVisitor {
            type Value = CpuSet;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a set of CPUs in quotes, such as \"0-3,8\"")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<CpuSet, E> {
                text.parse().map_err(E::custom)
            }
        }
        deserializer.deserialize_str(CpuListVisitor)
    }
}

impl From<CpuSet> for String {
    fn from(set: CpuSet) -> String {
        ranges(set.iter())
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&ranges(self.iter()))
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn malformed_lists_name_the_entry() {
        for (text, cause) in [("0,,1", "\"\""), ("3-1", "backwards"), ("0-8192", "limit")] {
            assert!(text.parse::<CpuSet>().unwrap_err().contains(cause), "{text}");
        }
    }
}
