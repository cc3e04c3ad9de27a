"""The types that the loop, the engine and their helpers pass to each other."""

from dataclasses import dataclass
from typing import Any

import torch

from trainer.config import Config
from trainer.distributed import Ranks

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Sums:
    """Over a step's micro-batches on all ranks."""

    loss: float
    balance: float  # an MoE's weighted balance loss, on the same scale
    tokens: float


@dataclass(frozen=True)
class StepResult:
    sums: Sums
    labels: float
    lr: float
    grad_norm: float  # before clipping; if it is not finite, the update was skipped
    loss_scale: float | None  # None without a scaler


@dataclass
class Run:
    """A run in progress. `config` has every open setting worked out."""

    config: Config
    ranks: Ranks
    model: Any
    tokenizer: Any
    steps_per_epoch: int
    started: float  # on the monotonic clock
    step: int = 0  # steps done
    loss: float | None = None  # of the latest step, per label, over all ranks
    eval_loss: float | None = None  # of the latest validation
    stop_reason: str | None = None

    @property
    def is_main(self) -> bool:
        return self.ranks.is_main

    @property
    def epoch(self) -> int:
        """The epoch of the latest step, from 1."""
        return -(-self.step // self.steps_per_epoch)

    @property
    def ends_epoch(self) -> bool:
        return self.step % self.steps_per_epoch == 0

    @property
    def finished(self) -> bool:
        return self.step >= self.config.max_steps

    def stop(self, reason: str = "a request") -> None:
        """Ask all ranks to save and stop at the end of this step."""
        self.stop_reason = self.stop_reason or reason
