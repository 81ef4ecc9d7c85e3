//! The keys and values that a step's tasks store for each other through PMI.

use std::collections::BTreeMap;

/// The most bytes of PMI keys and values that a step may store on one node. They are kept in the
/// memory of the step's supervising process, which the step's own memory limit may not cover.
const MAX_BYTES: usize = 64 << 20;
/// An estimate of the memory that one entry takes besides its key and its value.
const ENTRY_BYTES: usize = 192;

/// One of the separate sets of keys that PMI has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Space {
    /// The keys that all the step's tasks share, on every node.
    Job,
    /// PMI-2's node attributes, which only the tasks on one node share.
    Node,
    /// The names that tasks have registered with `MPI_Publish_name`.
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

    /// Stores a value, in place of any that the key has. Fails if the step's keys and values would
    /// exceed `MAX_BYTES`.
    pub fn put(&mut self, space: Space, key: &[u8], value: &[u8]) -> Result<(), String> {
        self.remove(space, key);
        if self.bytes + cost(key, value) > MAX_BYTES {
            return Err(format!("more than the step's {} MiB of keys and values", MAX_BYTES >> 20));
        }
        self.bytes += cost(key, value);
        self.entries.insert((space, key.into()), value.into());
        Ok(())
    }

    /// Removes a key, and returns whether the key was there.
    pub fn remove(&mut self, space: Space, key: &[u8]) -> bool {
        let Some(value) = self.entries.remove(&(space, key.into())) else { return false };
        self.bytes -= cost(key, &value);
        true
    }
}

fn cost(key: &[u8], value: &[u8]) -> usize {
    key.len() + value.len() + ENTRY_BYTES
}
