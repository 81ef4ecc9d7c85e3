//! Defines the types for amounts of memory and sets of CPUs, which every stage of steprun uses.

mod bytes;
mod cpu_set;

pub use self::bytes::Bytes;
pub use self::cpu_set::CpuSet;
