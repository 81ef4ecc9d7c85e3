//! The quantities that every stage speaks in.
#![forbid(unsafe_code)]

mod bytes;
mod cpu_set;

pub use bytes::Bytes;
pub use cpu_set::CpuSet;
