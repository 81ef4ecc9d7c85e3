//! Tests of steprun's programs on real NVIDIA GPUs. `tests/gpu/build` packs these tests for a
//! machine that has such GPUs.

mod capture;
mod cards;
mod gpu;
mod occupant;
mod recorded;
mod stand_in;
