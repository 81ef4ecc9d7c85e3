//! Tests of the hooks that put every job of a resource manager under steprun, `steprun-starter` and
//! the PBS hook, and of what `stepctl check` says of them. The tests of Slurm's plugin are in
//! `tests/slurm`.

mod check;
mod pbs_hook;
mod starter;
mod starter_gridengine;
mod starter_htcondor;
