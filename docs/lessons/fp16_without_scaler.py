"""Lesson 3: without the scaler, fp16 rounds small gradients to zero.

The gradient of a logit is about its probability over the step's label count, and the smallest fp16 number is
6e-8. So the larger the step, the more is lost, and nothing raises an error. To be quick, a large step here is
a small one taken many times over: each copy would give the same gradient, so one is computed and multiplied.
"""

import torch
import toy
from torch.nn.parallel import DistributedDataParallel

STEP_SIZES = {"1k": 1_000, "500k": 500_000, "4M": 4_000_000}  # labels


def error(labels: int, broken: bool) -> float:
    records = toy.records_of_step(0)
    model = DistributedDataParallel(toy.Model())
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu", enabled=not broken)

    with torch.autocast("cpu", torch.float16):
        loss_sum = model(toy.my_share(records))
    scaler.scale(loss_sum * toy.RANKS / labels).backward()
    scaler.unscale_(optimizer)

    for parameter in model.parameters():  # the copies add up in fp32, as micro-batches do
        assert parameter.grad is not None
        parameter.grad *= labels / toy.label_count(records)
    return toy.gradient_error(model.module, records)


def lesson() -> toy.Table:
    return {
        way: {f"gradient error, {name} labels": error(labels, broken) for name, labels in STEP_SIZES.items()}
        for way, broken in (("with the scaler", False), ("without it", True))
    }


if __name__ == "__main__":
    toy.run(lesson)
