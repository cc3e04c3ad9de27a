"""The loss of logits against their labels, summed: the plain way, and one that takes less memory."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data_tools.records import IGNORE

CrossEntropy = Callable[[Tensor, Tensor], Tensor]  # of (rows, vocabulary) and (rows,)


def cross_entropy_sum(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels, ignore_index=IGNORE, reduction="sum")


def lean_cross_entropy_sum(logits: Tensor, labels: Tensor) -> Tensor:
    """torch's backward pass fills two more tensors of the logits' size. This one reuses the one it saved."""
    return _Lean.apply(logits.float(), labels)


class _Lean(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        context.save_for_backward(log_probabilities := logits.log_softmax(-1), labels)
        return F.nll_loss(log_probabilities, labels, ignore_index=IGNORE, reduction="sum")

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        log_probabilities, labels = context.saved_tensors
        gradient = log_probabilities.exp_()  # the probabilities, less 1 at the label
        gradient[torch.arange(len(labels)), labels.clamp(min=0)] -= 1
        return gradient.mul_(upstream * (labels != IGNORE)[:, None]), None
