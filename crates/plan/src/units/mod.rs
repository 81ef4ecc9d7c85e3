//! The quantities and names that every stage speaks in.

mod bytes;
mod cpu_set;

pub use self::bytes::Bytes;
pub use self::cpu_set::CpuSet;
