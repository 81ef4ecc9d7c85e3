//! How the process that supervises a sweep's item tells the sweep what the item's exit status
//! cannot say, such as that the item was cancelled.

use std::io::{self, PipeReader, PipeWriter, Read, Write};

use steprun_sys::descriptor::set_blocking;

use crate::step::observer::Observer;

/// Something that happened to a sweep's item, and that its exit status does not show.
#[derive(Clone, Copy, PartialEq)]
pub enum Remark {
    /// A signal asked the step of a sweep's item to end.
    Cancelled,
    /// The tasks of a sweep's item left processes running, which steprun killed.
    KilledLeftovers,
}

/// The pipe by which a sweep's items on one node report that they were cancelled or left processes
/// behind. A message is the item's index in four bytes and the remark in one, and is written whole.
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

    /// Returns the index of a sweep's item and the next thing that it has reported, such as that it
    /// was cancelled, or `None` if the pipe is empty.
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
        // The write fails only if the sweep has gone, and then nobody needs this report on its
        // item.
        let _ = (&self.writer).write_all(&message);
    }
}

/// Watches the step of a sweep's item, and tells the sweep if the step was cancelled or left
/// processes behind.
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
