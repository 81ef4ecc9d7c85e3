#!/bin/sh
# Installs PyTorch, Lightning and JAX, for the `frameworks::` tests, outside the checkout. They come from
# conda-forge, whose PyTorch for CPUs does not bring gigabytes of CUDA with it.
set -eu

prefix="${STEPRUN_TEST_FRAMEWORKS:-$HOME/.cache/steprun/frameworks}"
if ! "$prefix/bin/python" -c 'import jax, lightning, torch' 2>/dev/null; then
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
        'pytorch=2.*=cpu_generic*' 'lightning=2.*' jax 'jaxlib=*=cpu*'
fi
