//! steprun in real batch jobs of Grid Engine and HTCondor. Slurm's are in `tests/slurm`.

mod gridengine;
mod htcondor;
