//! The marks of the holds that have not been given back.
//!
//! A step whose launcher and keeper are killed, and whose record is then removed, is left only in
//! its processes' marks. Reading every process is too slow for each launch, so this one file says
//! when to: when it lists a mark that nothing else accounts for, or has been removed itself.
//! Any user can write it. That can cause or spare a search, and frees no hold that has a record.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nix::fcntl::OFlag;

use crate::directory::may_grow_to;
use crate::locks;
use crate::mark::{self, Mark};
use crate::state::State;

const NAME: &str = "marks.roster";

/// The file is a row of these. The first is `COMPLETE` once a search has filled the rest in.
const SLOT_BYTES: usize = 8;
const MAX_SLOTS: usize = 8192;
const COMPLETE: u64 = u64::from_le_bytes(*b"roster1\n");
const FREE: u64 = 0;
const TAKEN: u64 = 1 << mark::BITS;

/// One that cannot be opened is never complete.
pub struct Roster(Option<File>);

impl Roster {
    pub fn open(state: &State) -> Self {
        Self(state.open_communal(NAME, OFlag::O_RDWR).ok())
    }

    /// `None` if some may be missing.
    pub fn marks(&self) -> Option<Vec<Mark>> {
        let slots = self.slots();
        let taken = slots.iter().filter(|&&slot| slot >> mark::BITS == 1);
        (slots.first() == Some(&COMPLETE)).then(|| taken.map(|slot| Mark(slot ^ TAKEN)).collect())
    }

    /// With all that a search found, which must have begun after the file was opened.
    pub fn complete(&self, marks: &[Mark]) {
        if self.marks().is_none() && marks.iter().all(|&mark| self.add(mark)) {
            self.replace(0, FREE, COMPLETE);
        }
    }

    pub fn add(&self, mark: Mark) -> bool {
        let slots = self.slots();
        let free =
            (1..MAX_SLOTS).filter(|&place| slots.get(place).is_none_or(|&slot| slot == FREE));
        slots.contains(&(TAKEN | mark.0))
            || self.0.is_some()
                && free.take(64).any(|place| self.replace(place, FREE, TAKEN | mark.0))
    }

    pub fn remove(&self, mark: Mark) {
        for (place, slot) in self.slots().into_iter().enumerate() {
            if slot == TAKEN | mark.0 {
                self.replace(place, slot, FREE);
            }
        }
    }

    fn slots(&self) -> Vec<u64> {
        let Some(file) = &self.0 else { return Vec::new() };
        let length = file.metadata().map_or(0, |file| file.len() as usize);
        let mut bytes = vec![0; length.min(MAX_SLOTS * SLOT_BYTES)];
        let read = file.read_at(&mut bytes, 0).unwrap_or(0);
        bytes[..read].as_chunks().0.iter().map(|slot| u64::from_le_bytes(*slot)).collect()
    }

    /// False if the slot has another value, or another step is changing it. Never waits.
    fn replace(&self, place: usize, old: u64, new: u64) -> bool {
        let Some(file) = &self.0 else { return false };
        let bytes = (place * SLOT_BYTES) as u64..((place + 1) * SLOT_BYTES) as u64;
        let lock = |kind| locks::try_set(file, bytes.clone(), kind).unwrap_or(false);
        if may_grow_to(bytes.end).is_err() || !lock(libc::F_WRLCK) {
            return false;
        }
        let mut slot = [0; SLOT_BYTES];
        let is_replaced = file.read_at(&mut slot, bytes.start).is_ok()
            && u64::from_le_bytes(slot) == old
            && file.write_all_at(&new.to_le_bytes(), bytes.start).is_ok();
        lock(libc::F_UNLCK);
        is_replaced
    }
}
