//! Parses and prints amounts of memory, written as `srun --mem` takes them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Each unit of memory that srun takes, with the power of two that it stands for.
const UNITS: [(char, u32); 4] = [('T', 40), ('G', 30), ('M', 20), ('K', 10)];

/// An amount of memory in bytes. As text it has a binary unit, as in `16G`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub u64);

impl Bytes {
    pub const fn mebibytes(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// Multiplies the amount, saturating at the largest value that can be stored.
    pub fn times(self, factor: usize) -> Self {
        Self(self.0.saturating_mul(factor as u64))
    }

    /// Formats the amount to one decimal place, such as `1.2G`, for people to read. The text cannot
    /// be parsed back.
    pub fn rounded(self) -> String {
        let (unit, shift) =
            UNITS.into_iter().find(|(_, shift)| self.0 >> shift > 0).unwrap_or(UNITS[3]);
        let figure = format!("{:.1}", self.0 as f64 / (1u64 << shift) as f64);
        format!("{}{unit}", figure.trim_end_matches(".0"))
    }
}

/// Formats an amount of memory exactly, in the largest unit that divides it.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 {
            return f.pad("0");
        }
        match UNITS.into_iter().find(|(_, shift)| self.0.trailing_zeros() >= *shift) {
            Some((unit, shift)) => f.pad(&format!("{}{unit}", self.0 >> shift)),
            None => f.pad(&format!("{}B", self.0)),
        }
    }
}

/// Parses a whole number and a binary unit, such as `16G`, `16gb` or `16 GiB`. As in srun, a number
/// with no unit means mebibytes.
impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.trim().to_ascii_uppercase();
        let (digits, unit) =
            upper.split_at(upper.find(|c: char| !c.is_ascii_digit()).unwrap_or(upper.len()));
        let (Ok(count), Some(shift)) = (digits.parse::<u64>(), shift_of(unit.trim_start())) else {
            return Err(format!(
                "\"{text}\" is not an amount of memory; write a whole number and K, M, G or T, as in 16G"
            ));
        };
        let bytes = count.checked_mul(1 << shift);
        bytes.map(Self).ok_or_else(|| format!("\"{text}\" is more memory than a machine can have"))
    }
}

/// Returns the power of two that an upper-case unit of memory, such as `G`, `GB` or `GIB`, stands
/// for.
fn shift_of(unit: &str) -> Option<u32> {
    match unit {
        "" => Some(20),
        "B" => Some(0),
        _ => UNITS
            .into_iter()
            .find(|&(letter, _)| matches!(unit.strip_prefix(letter), Some("" | "B" | "IB")))
            .map(|(_, shift)| shift),
    }
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct AmountVisitor;
        impl de::Visitor<'_> for AmountVisitor {
            type Value = Bytes;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an amount of memory, such as \"16G\"")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Bytes, E> {
                text.parse().map_err(E::custom)
            }

            // An amount of memory with no unit is refused. It might mean bytes or mebibytes, and a
            // wrong guess would be out by a factor of a million.
            fn visit_u64<E: de::Error>(self, count: u64) -> Result<Bytes, E> {
                // The error for an amount of memory with no unit suggests the likelier unit. 2^26
                // mebibytes is 64T and 2^26 bytes is 64M, and few jobs have more than the first or
                // less than the second.
                let (unit, amount) = match count {
                    ..0x400_0000 => ("mebibytes", format!("{count}M")),
                    _ => ("bytes", Bytes(count).to_string()),
                };
                Err(E::custom(format!("{count} has no unit; for {unit}, write \"{amount}\"")))
            }

            fn visit_i64<E: de::Error>(self, count: i64) -> Result<Bytes, E> {
                match u64::try_from(count) {
                    Ok(count) => self.visit_u64(count),
                    Err(_) => {
                        Err(E::invalid_value(de::Unexpected::Signed(count), &"an amount above 0"))
                    }
                }
            }
        }
        deserializer.deserialize_any(AmountVisitor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_read_as_people_write_them() {
        for text in ["16G", "16g", "16GB", "16 GiB", " 16384", "16777216K"] {
            assert_eq!(text.parse(), Ok(Bytes(16 << 30)), "{text}");
        }
        for text in ["", "G", "1.5G", "-1", "16X", "16GG", "99999999999T"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
    }

    #[test]
    fn what_is_written_reads_back_exactly() {
        for (bytes, text) in [(0, "0"), (1, "1B"), (120_000 << 20, "120000M"), (2 << 40, "2T")] {
            assert_eq!(Bytes(bytes).to_string(), text);
            assert_eq!(text.parse(), Ok(Bytes(bytes)));
        }
        assert_eq!(Bytes::mebibytes(1229).rounded(), "1.2G");
    }
}
