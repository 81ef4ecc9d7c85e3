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

# install_debian_packages NAME...
install_debian_packages() {
    local as_root=()
    command -v apt-get >/dev/null || fail "this needs Debian or Ubuntu, such as a rust:bookworm container"
    [ "$(dpkg-query --show --showformat '${Status}\n' "$@" 2>/dev/null | grep -c 'ok installed')" = $# ] && return
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get -qq update
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 install --no-install-recommends "$@"
}
