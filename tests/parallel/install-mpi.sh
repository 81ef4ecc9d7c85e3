#!/bin/sh
# Installs what the `mpi::` tests need on Debian: MPICH, Open MPI and Slurm's PMI-2 client library.
set -eu

"$(dirname "$0")/../../.ci/install" gcc mpich libmpich-dev openmpi-bin libopenmpi-dev libpmi2-0-dev
