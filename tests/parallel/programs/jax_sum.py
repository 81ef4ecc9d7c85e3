"""Prints the sum of rank + 1 over all ranks, by JAX."""

import os

import jax
from jax.experimental import multihost_utils

master = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
jax.distributed.initialize(
    coordinator_address=master,
    num_processes=int(os.environ["WORLD_SIZE"]),
    process_id=int(os.environ["RANK"]),
    local_device_ids=int(os.environ["LOCAL_RANK"]),
    coordinator_bind_address=master,
)
total = multihost_utils.process_allgather(jax.numpy.array(jax.process_index() + 1)).sum()
print(f"rank {jax.process_index()}: sum {total}\n", end="", flush=True)
