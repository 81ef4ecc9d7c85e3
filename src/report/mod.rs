//! What the programs print for people and for other programs.
#![forbid(unsafe_code)]

pub mod usage;
