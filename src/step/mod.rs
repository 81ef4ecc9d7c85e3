//! Takes a step from its flags to its plan, its hold and its cgroups.

pub mod admit;
pub mod confine;
pub mod facts;
pub mod gpu_state;
pub mod lookup;
pub mod user;
