"""Lesson 5: give each rank a shard of its own, and the one with the longer shard hangs.

A backward pass under DDP is a collective. Once rank 1 has run out of data, rank 0 waits for it in vain: by
default for 30 minutes under gloo and 10 under NCCL, and here for 5 seconds. Stopping with the shortest shard
ends the hang and drops data. Dealing out the records of one common order does neither.
"""

import time
from datetime import timedelta

import torch
import torch.distributed as dist
import toy
from torch.nn.parallel import DistributedDataParallel

SHARDS = [toy.TRAIN[:25], toy.TRAIN[25:41]]
TIMEOUT = timedelta(seconds=5)


def epoch(my_records: list[bytes], steps: int) -> dict[str, float]:
    """A record a step. A rank that has steps left and no record runs a filler of weight zero."""
    group = dist.new_group()  # its own, since a group that has timed out cannot be used again
    model = DistributedDataParallel(toy.Model(), process_group=group)
    optimizer = torch.optim.AdamW(model.parameters())
    dist.barrier()
    group.set_timeout(TIMEOUT)  # only now, so that a slow start is not taken for the hang

    used, hung = 0, 0.0
    for step in range(steps):
        is_real, began = step < len(my_records), time.perf_counter()
        try:
            (model([my_records[step] if is_real else b"filler"]) * is_real).backward()
        except RuntimeError as error:
            if "Timed out" not in str(error):
                raise
            hung = time.perf_counter() - began
            break
        optimizer.step()
        optimizer.zero_grad()
        used += is_real

    totals = torch.tensor([used, hung])
    dist.all_reduce(totals)  # in the default group; rank 1 waits here while rank 0 hangs
    return {
        "records": sum(map(len, SHARDS)),
        "trained on": totals[0].item(),
        "seconds hung": totals[1].item(),
    }


def lesson() -> toy.Table:
    records, my_shard = SHARDS[0] + SHARDS[1], SHARDS[dist.get_rank()]
    return {
        "one order, dealt out": epoch(toy.my_share(records), steps=-(-len(records) // toy.RANKS)),
        "a shard a rank": epoch(my_shard, steps=len(my_shard)),
        "stop with the shortest": epoch(my_shard, steps=min(map(len, SHARDS))),
    }


if __name__ == "__main__":
    toy.run(lesson)
