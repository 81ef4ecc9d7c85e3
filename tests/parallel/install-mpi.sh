#!/bin/sh
# Installs what the `mpi::` tests need on Debian: MPICH, Open MPI and Slurm's PMI-2 client library.
set -eu

"$(dirname "$0")/../../.ci/install" gcc mpich libmpich-dev openmpi-bin libopenmpi-dev libpmi2-0-dev

# For the guest, which has no compiler. Its later versions of both run what these build.
cd "$(dirname "$0")/../.."
mkdir -p target/mpi
for mpi in mpich openmpi; do "mpicc.$mpi" -o "target/mpi/$mpi" tests/parallel/programs/allreduce.c; done
