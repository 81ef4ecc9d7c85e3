//! Tests that call the planner as a library: properties over random nodes, jobs and requests, and
//! cases that need other steps' holds or a kind of job that `steprun --dry-run` cannot describe.
//!
//! The random cases are the same in every run. `PROPTEST_CASES=100000` asks for more of them, and
//! `PROPTEST_RNG_SEED` for others.

mod advice;
mod boundaries;
mod case;
mod confinement;
mod cpu_sets;
mod gpu_choice;
mod invariants;
mod kinds_of_job;
mod locality;
mod parts;
mod pinned;
mod random;
mod search;
mod side_by_side;
mod take_last;
mod variables;
