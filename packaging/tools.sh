# shellcheck shell=bash
# What packaging/build and packaging/test share. They run from the top of the checkout.

# The oldest glibc that the programs run on: RHEL 8's.
glibc=2.28
cache=${XDG_CACHE_HOME:-$HOME/.cache}/steprun-packaging
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
packages=$target/packages
version=$(sed -n '0,/^version = /s/^version = "\(.*\)"/\1/p' Cargo.toml)
export glibc cache target packages version

fail() {
    echo "$0: $*" >&2
    exit 1
}
