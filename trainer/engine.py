"""What the loop asks of an engine. ddp.py is the one to read."""

from typing import Any, Protocol

import torch
from torch import Tensor

from trainer.data.batch import Batch
from trainer.distributed import Ranks
from trainer.run import StepResult, Sums


class Engine(Protocol):
    """Every rank must make the same calls, in the same order."""

    ranks: Ranks
    model: Any

    def step(self, micro_batches: list[Batch]) -> StepResult:
        """One update. Raises FloatingPointError, before the update, if the run has diverged."""

    def loss_sum(self, batch: Batch) -> Tensor: ...

    def whole(self, model: Any) -> Any:
        """The model with whole weights, on rank 0 at least, to be saved."""

    def state_dict(self) -> dict[str, Any]:
        """Whole, on rank 0 at least, and in one format for all engines."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def add_up(ranks: Ranks, micro_batches: list[Batch], losses: list[Tensor]) -> Sums:
    tokens = sum(batch.token_count for batch in micro_batches)
    return Sums(*ranks.sum(*torch.stack(losses).sum(0).tolist(), tokens))
