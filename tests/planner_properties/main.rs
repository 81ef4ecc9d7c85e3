//! The planner's invariants, over seeded random nodes, jobs and requests.

mod case;
mod common;
mod confinement;
mod gpu_choice;
mod invariants;
mod kinds_of_job;
mod locality;
mod pinned;
mod random;
mod side_by_side;
mod take_last;
