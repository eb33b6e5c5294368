"""A rule over all pairs of rows on all ranks: `torchrun --nproc-per-node 2 examples/sharded_pairs.py`."""

import gc

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from logicc import logic_to_loss


def main():
    torch.manual_seed(dist.get_rank())
    price = nn.Linear(3, 1)
    rule = logic_to_loss("forall x, y where x[0] <= y[0]: price(x) <= price(y)", {"price": price}, sharded=["x", "y"])
    model, optimiser = DistributedDataParallel(rule), torch.optim.Adam(price.parameters(), lr=0.02)
    for step in range(41):
        rows = torch.randn(32 + dist.get_rank(), 3)  # this rank's own
        optimiser.zero_grad()
        (loss := model(x=rows, y=rows)).backward()
        optimiser.step()
        if step % 20 == 0:
            print(f"rank {dist.get_rank()}, step {step}: loss {loss:.3f}", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    gc.collect()  # frees the DDP wrapper, whose threads abort the process if they outlive the group
    dist.barrier()
    dist.destroy_process_group()
