//! The sizes past which input is refused.

use std::fmt;
use std::marker::PhantomData;

use serde::{Deserialize, Deserializer, de};

pub const MAX_TASKS: usize = 65_536;
pub const MAX_CPUS: usize = 8_192;
pub const MAX_GPUS: usize = 1_024;

/// Stops a list at its limit: three bytes of the file can be a thousand in memory.
pub fn at_most<'de, D: Deserializer<'de>, T: Deserialize<'de>, const LIMIT: usize>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    bounded_list(deserializer, LIMIT, "a list")
}

/// The same, with what to say is `expected` of a value that is no list.
pub fn bounded_list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
    limit: usize,
    expected: &'static str,
) -> Result<Vec<T>, D::Error> {
    struct List<T>(usize, &'static str, PhantomData<T>);
    impl<'de, T: Deserialize<'de>> de::Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(self.1)
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, mut entries: A) -> Result<Vec<T>, A::Error> {
            let mut list = Vec::new();
            while let Some(entry) = entries.next_element()? {
                if list.len() == self.0 {
                    return Err(de::Error::custom(format!(
                        "a list is past the limit of {} entries",
                        self.0
                    )));
                }
                list.push(entry);
            }
            Ok(list)
        }
    }
    deserializer.deserialize_seq(List(limit, expected, PhantomData))
}
