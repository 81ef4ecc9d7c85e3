//! Defines the largest numbers of tasks, CPUs and GPUs that steprun accepts, and deserializers that
//! keep lists within such limits.

use std::fmt;
use std::marker::PhantomData;

use serde::{Deserialize, Deserializer, de};

pub const MAX_TASKS: usize = 65_536;
pub const MAX_CPUS: usize = 8_192;
pub const MAX_GPUS: usize = 1_024;

/// Deserializes a list of at most `LIMIT` entries. A limit is needed because three bytes of a file
/// can become a thousand bytes in memory.
pub fn at_most<'de, D: Deserializer<'de>, T: Deserialize<'de>, const LIMIT: usize>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    bounded_list(deserializer, LIMIT, "a list")
}

/// Deserializes a list of at most `limit` entries. If the value is not a list, the error says that
/// `expected` was expected.
pub fn bounded_list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
    limit: usize,
    expected: &'static str,
) -> Result<Vec<T>, D::Error> {
    struct ListVisitor<T> {
        limit: usize,
        expected: &'static str,
        entry: PhantomData<T>,
    }

    impl<'de, T: Deserialize<'de>> de::Visitor<'de> for ListVisitor<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(self.expected)
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, mut entries: A) -> Result<Vec<T>, A::Error> {
            let mut list = Vec::new();
            while let Some(entry) = entries.next_element()? {
                if list.len() == self.limit {
                    return Err(de::Error::custom(format!(
                        "a list is past the limit of {} entries",
                        self.limit
                    )));
                }
                list.push(entry);
            }
            Ok(list)
        }
    }
    deserializer.deserialize_seq(ListVisitor { limit, expected, entry: PhantomData })
}
