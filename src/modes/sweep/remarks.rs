//! How an item's keeper tells the sweep what the item's exit status cannot say.

use std::io::{self, PipeReader, PipeWriter, Read, Write};

use steprun_sys::descriptor::set_blocking;

use crate::step::observer::Observer;

/// Something that happened to an item, besides its exit status.
#[derive(Clone, Copy, PartialEq)]
pub enum Remark {
    /// A signal asked the item's step to end.
    Cancelled,
    /// The item's tasks left processes running, which the keeper killed.
    KilledLeftovers,
}

/// The pipe that all of a node's items write their remarks to. A message is the item's index in four
/// bytes and the remark in one, and is written whole.
pub struct RemarkPipe {
    reader: PipeReader,
    writer: PipeWriter,
}

impl RemarkPipe {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        set_blocking(&reader, false)?;
        Ok(Self { reader, writer })
    }

    /// Returns the next remark with its item's index, or `None` if the pipe is empty.
    pub fn next(&self) -> Option<(u32, Remark)> {
        let mut message = [0; 5];
        (&self.reader).read_exact(&mut message).ok()?;
        let [index @ .., kind] = message;
        let is_cancelled = kind == Remark::Cancelled as u8;
        let remark = if is_cancelled { Remark::Cancelled } else { Remark::KilledLeftovers };
        Some((u32::from_ne_bytes(index), remark))
    }

    pub fn send(&self, index: u32, remark: Remark) {
        let message = [&index.to_ne_bytes()[..], &[remark as u8]].concat();
        // The write fails only if the sweep has gone, and then nobody needs the remark.
        let _ = (&self.writer).write_all(&message);
    }
}

/// The observer of an item's step, which passes the step's events on as remarks.
pub struct ItemObserver<'a> {
    pub index: u32,
    pub pipe: &'a RemarkPipe,
}

impl Observer for ItemObserver<'_> {
    fn killed_leftovers(&self) {
        self.pipe.send(self.index, Remark::KilledLeftovers);
    }

    fn cancelled(&self) {
        self.pipe.send(self.index, Remark::Cancelled);
    }
}
