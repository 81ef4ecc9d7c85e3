//! The keys and values that tasks leave for each other, up to a limit.

use std::collections::BTreeMap;

const MAX_BYTES: usize = 64 << 20;
/// About what an entry costs beyond its text.
const ENTRY_BYTES: usize = 192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Space {
    /// The key-value space, and the job's attributes.
    Job,
    /// PMI-2's node attributes.
    Node,
    /// `MPI_Publish_name`.
    Names,
}

#[derive(Default)]
pub struct Store {
    entries: BTreeMap<(Space, Vec<u8>), Vec<u8>>,
    bytes: usize,
}

impl Store {
    pub fn get(&self, space: Space, key: &[u8]) -> Option<&[u8]> {
        self.entries.get(&(space, key.into())).map(Vec::as_slice)
    }

    pub fn put(&mut self, space: Space, key: &[u8], value: &[u8]) -> Result<(), String> {
        self.remove(space, key);
        if self.bytes + cost(key, value) > MAX_BYTES {
            return Err(format!("more than the step's {} MiB of keys and values", MAX_BYTES >> 20));
        }
        self.bytes += cost(key, value);
        self.entries.insert((space, key.into()), value.into());
        Ok(())
    }

    /// Whether it was there.
    pub fn remove(&mut self, space: Space, key: &[u8]) -> bool {
        let removed = self.entries.remove(&(space, key.into()));
        removed.inspect(|value| self.bytes -= cost(key, value)).is_some()
    }
}

fn cost(key: &[u8], value: &[u8]) -> usize {
    key.len() + value.len() + ENTRY_BYTES
}
