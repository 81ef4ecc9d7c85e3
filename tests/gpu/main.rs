//! The real programs on real NVIDIA GPUs. `tests/gpu/build` packs these tests for such a machine.

mod capture;
mod cards;
mod gpu;
mod occupant;
mod recorded;
mod stand_in;
