//! The real programs under real cgroups. The tasks try to break out.

extern crate support;

mod cases;
mod check;
mod cleanup;
mod cpus;
mod devices;
mod live;
mod memory;
mod old_kernels;
mod parents;
mod users;

use support::{cgroups as job, running};
