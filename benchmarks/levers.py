"""What each lever of a CPU run is worth: `python -m benchmarks.levers [the trainer's flags]`.

Each step is run once for each lever, with that one off, and before each of those with all on. So the two
times of a ratio are taken seconds apart, on one batch, and a shared machine's drift mostly cancels.
"""

import time
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from torch import nn

from benchmarks.harness import describe_machine, spread
from trainer import pretrain
from trainer.data.batch import Batch
from trainer.ddp import DDPEngine
from trainer.model.cross_entropy import cross_entropy_sum
from trainer.model.dropout import QuickDropout
from trainer.model.objective import Objective
from trainer.plan import Plan
from trainer.run import Run

Patches = list[Any]


def levers_of(objective: Objective) -> dict[str, Patches]:
    """For each lever that this run has, what turns it off."""
    modules = list(objective.modules())
    levers: dict[str, Patches] = {
        "last layer": [patch.object(objective, "last_feed_forward", None)]
        if objective.last_feed_forward
        else [],
        "dropout": [
            patch.object(objective, "quick_dropout", False),
            patch.object(QuickDropout, "forward", nn.Dropout.forward),
        ],
        "cross-entropy": [patch.object(objective, "cross_entropy", cross_entropy_sum)],
        "oneDNN": [
            patch.object(module, "forward", nn.Linear.forward.__get__(module))
            for module in modules
            if type(module) is nn.Linear and "forward" in vars(module)
        ],
        "nothing (the noise)": [ExitStack()],
    }
    return {name: patches for name, patches in levers.items() if patches}


def seconds(engine: DDPEngine, micro_batches: list[Batch], patches: Patches) -> float:
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        began = time.perf_counter()
        engine.step(micro_batches)
        return time.perf_counter() - began


def compare(run: Run, plan: Plan, engine: DDPEngine, *others: Any) -> None:
    levers = levers_of(engine.model.module)
    ratios: dict[str, list[float]] = {name: [] for name in levers}
    for step in range(1, plan.config.max_steps + 1):
        micro_batches = plan.train.micro_batches(step)
        for name, patches in levers.items():
            on, off = (seconds(engine, micro_batches, each) for each in ([], patches))
            ratios[name].append(off / on)
    for name, values in ratios.items():  # the first step grows the heap
        print(f"{name}: {spread(values[1:], '.2f')} times the speed without it")
    print(f"medians (and ranges) of {plan.config.max_steps - 1} steps on {describe_machine()}")


if __name__ == "__main__":
    with patch.object(pretrain, "train", compare):
        pretrain.main()
