//! The sizes past which input is refused.
#![forbid(unsafe_code)]

pub const MAX_TASKS: usize = 65_536;
pub const MAX_CPUS: usize = 8_192;
pub const MAX_GPUS: usize = 1_024;
pub const MAX_FILE_BYTES: u64 = 64 << 20;
