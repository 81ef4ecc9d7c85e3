"""Prints the UUID of the GPU on which NCCL has summed over the ranks, or "none" if there is no GPU."""

import os

import torch
import torch.distributed as dist


def main() -> None:
    if not torch.cuda.is_available():
        print("none")
        return
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    ones = torch.ones(64, 64, device=device)
    total = (ones @ ones).sum()
    dist.all_reduce(total)
    assert total.item() == 64**3 * dist.get_world_size(), total
    print(f"GPU-{torch.cuda.get_device_properties(device).uuid}\n", end="", flush=True)
    dist.destroy_process_group()


main()
