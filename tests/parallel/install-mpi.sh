#!/bin/sh
# Installs what the `mpi::` tests need on Debian: MPICH, Open MPI and Slurm's PMI-2 client library.
set -eu

packages="gcc mpich libmpich-dev openmpi-bin libopenmpi-dev libpmi2-0-dev"
# shellcheck disable=SC2086 # a list of words
if ! dpkg --status $packages >/dev/null 2>&1; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $packages
fi
