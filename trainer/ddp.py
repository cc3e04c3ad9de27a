"""One optimiser update under DistributedDataParallel, written out by hand.

Every rank holds the whole model and runs its share of the step's micro-batches. DDP combines their
gradients, so every rank makes the same update, and the copies stay equal. loop.py calls `step`.
"""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

from trainer.config import Config
from trainer.data.batch import Batch
from trainer.distributed import Ranks
from trainer.engine import add_up
from trainer.model.objective import Objective
from trainer.optim import load_state_by_name, make_optimizer, state_by_name
from trainer.run import DTYPES, StepResult


class DDPEngine:
    def __init__(
        self, objective: Objective, config: Config, ranks: Ranks, filler: Batch, optimizer: Any
    ) -> None:
        self.ranks, self.objective, self.weights = ranks, objective, list(objective.parameters())
        self.model: Any = objective  # a lone rank has nobody to talk to, and is quicker without DDP
        self.no_sync: Any = nullcontext
        if ranks.count > 1:
            unused = objective.has_unused_parameters
            self.model = DistributedDataParallel(
                objective, find_unused_parameters=unused, gradient_as_bucket_view=True
            )
            self.no_sync = self.model.no_sync

        # AdamW with warm-up and decay, unless the user's hooks file has made an `optimizer`.
        self.optimizer, self.scheduler = make_optimizer(objective.model, config, optimizer)
        self.max_grad_norm = config.max_grad_norm or math.inf

        # The weights stay in fp32; autocast runs the matrix products in half precision. fp16 has so
        # narrow a range that small gradients would round to zero, so the scaler multiplies the loss
        # by a large factor first. In bf16 and fp32 it is disabled, and its methods pass through.
        self.dtype = DTYPES[config.precision]
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=self.dtype == torch.float16)

        # DDP regroups the gradients after its first backward pass, which changes the order of their
        # sums. With that pass spent here, a resumed run adds in the same order as an unbroken one.
        with self.autocast():
            loss_sums = self.model(filler.to(ranks.device))
        loss_sums.sum().backward()
        self.clear_gradients()

    def clear_gradients(self) -> None:
        # Zeroed in place, they stay in DDP's buckets without a second copy. A lone rank has no buckets, and
        # saves that pass. An unused weight's gradient must be None, or the optimiser would move the weight.
        self.optimizer.zero_grad(set_to_none=self.ranks.count == 1 or self.objective.has_unused_parameters)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.ranks.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def step(self, micro_batches: list[Batch]) -> StepResult:
        """One update from this rank's share of the global batch."""
        # The loss is the mean over all labels of the step, on all ranks. A mean of micro-batch means
        # would let a batch of 10 labels count as much as one of 100. DDP divides by the rank count,
        # so the weight undoes that.
        (labels,) = self.ranks.sum(sum(batch.label_count for batch in micro_batches))  # ranks wait here
        weight = self.ranks.count / max(labels, 1)

        losses = []
        for batch in micro_batches:
            # Gradients add up locally, and cross the network once, during the last backward pass.
            with nullcontext() if batch is micro_batches[-1] else self.no_sync():
                with self.autocast():
                    loss_sums = self.model(batch)  # (2,): of the labels, and of an MoE's balance
                self.scaler.scale(loss_sums.sum() * weight).backward()
            losses.append(loss_sums.detach())

        # From here on all ranks hold the same gradient, so they decide alike without talking.
        self.scaler.unscale_(self.optimizer)  # the clipping threshold is in true units
        grad_norm = clip_grad_norm_(self.weights, self.max_grad_norm).item()
        sums = add_up(self.ranks, micro_batches, losses)  # for the log; `.item()` has waited for the GPU
        if not math.isfinite(grad_norm) and self.scaler.get_scale() <= 1:
            raise FloatingPointError  # no scaler (its scale is then 1), or no scale left to lower

        lr = float(self.scheduler.get_last_lr()[0])
        self.scaler.step(self.optimizer)  # does nothing if a gradient overflowed
        self.scaler.update()  # halves the scale if so; doubles it after 2,000 good steps
        self.scheduler.step()
        self.clear_gradients()

        scale = self.scaler.get_scale() if self.scaler.is_enabled() else None
        return StepResult(sums, labels, lr, grad_norm, scale)

    @torch.no_grad()
    def loss_sum(self, batch: Batch) -> Tensor:
        """For validation. It bypasses DDP, as there is no gradient to share."""
        with self.autocast():
            return self.objective(batch)[0]

    def whole(self, model: Any) -> Any:
        return model  # every rank has all of it

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": state_by_name(self.optimizer),
            "scheduler": self.scheduler.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_state_by_name(self.optimizer, state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        if state["scaler"]:  # empty if the run was not in fp16 before
            self.scaler.load_state_dict(state["scaler"])
