#!/bin/sh
# Installs mpi4py from conda-forge, on MPICH and on Open MPI 4 and 5, for the slow tests in a guest.
set -eu
cd "$(dirname "$0")/../.."

for mpi in mpich=4 openmpi=4 openmpi=5; do
    place=$PWD/target/mpi/$(echo "$mpi" | tr -d =)
    # The builds that start with h have the library, and the others expect the system's.
    [ -x "$place/bin/python" ] ||
        micromamba create --yes --quiet --prefix "$place" --override-channels --channel conda-forge "$mpi.*=h*" mpi4py python=3.12
done
