//! Tests of steprun in real batch jobs of Grid Engine and HTCondor. The tests in Slurm's jobs are
//! in `tests/slurm`.

mod gridengine;
mod htcondor;
