#!/bin/sh
# Installs what the `mpi::` tests need. Debian gives MPICH 4, Open MPI 4 and Slurm's PMI-2 client
# library. MPICH 5 and Open MPI 5 come from conda-forge, by micromamba, and go into the user's cache.
set -eu
cd "$(dirname "$0")/../.."

.ci/install gcc iproute2 mpich libmpich-dev openmpi-bin libopenmpi-dev libpmi2-0-dev

cache=${XDG_CACHE_HOME:-$HOME/.cache}/steprun/mpi
for mpi in mpich openmpi; do
    # The builds that start with h have the library, and the others expect the system's.
    [ -x "$cache/${mpi}5/bin/mpicc" ] ||
        micromamba create --yes --quiet --prefix "$cache/${mpi}5" --override-channels --channel conda-forge "$mpi=5.*=h*"
done

# For the guest, which has no compiler. Its later versions of both run what these build.
mkdir -p target/mpi
for mpi in mpich openmpi; do "mpicc.$mpi" -o "target/mpi/$mpi" tests/parallel/programs/allreduce.c; done
