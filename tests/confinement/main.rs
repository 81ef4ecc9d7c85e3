//! Tests of the cgroups that steprun makes by itself. The steps run in real cgroups, and their tasks
//! try to break out.

mod cases;
mod check;
mod cleanup;
mod cpus;
mod devices;
mod live;
mod memory;
mod old_kernels;
mod parents;
mod sweeps;
mod users;
