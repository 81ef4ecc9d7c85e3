"""Prints the sum of rank + 1 over all ranks, by torch.distributed."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
term = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(term)
print(f"rank {dist.get_rank()}: sum {term.item()}\n", end="", flush=True)
dist.destroy_process_group()
