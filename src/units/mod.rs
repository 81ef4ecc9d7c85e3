//! The quantities and names that every stage speaks in.
#![forbid(unsafe_code)]

pub mod brackets;
mod bytes;
mod cpu_set;

pub use bytes::Bytes;
pub use cpu_set::CpuSet;

/// FNV-1a. Unlike the standard library's hash, it is the same in every build.
pub fn stable_hash(text: &str) -> u64 {
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, mix)
}

pub fn without_domain(host: &str) -> &str {
    host.split_once('.').map_or(host, |(name, _)| name)
}
