"""Sums the loss over the labelled rows a chunk at a time, so that only one chunk's logits exist at once.

The (tokens, vocabulary) matrix would be a run's largest tensor by far. objective.py says what a chunk's
loss is; this file sees to its gradient.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LOGITS_PER_CHUNK = 2**25  # on a CPU; 128 MB in fp32

Chunk = tuple[Tensor, Tensor]  # hidden states and their labels
ChunkLoss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Lockstep:
    """For an engine whose ranks must all run the head equally often."""

    most_labels: int  # of any rank's micro-batch
    recompute: bool  # if the weights cannot be differentiated ahead of the backward pass


def rows_per_chunk(width: int, device: torch.device, fused: bool) -> int:
    """`width` is the number of logits that the head makes of a row, or 0 if it makes none."""
    logits = LOGITS_PER_CHUNK
    if device.type == "cuda":
        # Each chunk costs several passes over the head's weights, which on a GPU take as long as the
        # products of a thousand rows. Compiled in half precision, a logit needs 4 bytes and not 12.
        is_lean = fused and torch.is_grad_enabled() and torch.is_autocast_enabled("cuda")
        logits *= 32 if is_lean else 8
    return max(logits // width, 1) if width else 2**62


def sum_over_chunks(
    chunk_loss: ChunkLoss,
    hidden: Tensor,  # (rows, width)
    labels: Tensor,  # (rows,)
    count: int,
    parameters: Iterable[Tensor],
    recompute: bool,
) -> Tensor:
    if count == 1:
        return chunk_loss(hidden, labels)
    # Copies, since compiled code that is given a view depends on the tensor behind it.
    pairs = zip(hidden.tensor_split(count), labels.tensor_split(count), strict=True)
    # The last chunk is the first that the backward pass needs, so it alone keeps its logits.
    *earlier, last = ((rows.clone(), targets.clone()) for rows, targets in pairs)
    device = hidden.device.type
    in_fp16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
    if not torch.is_grad_enabled():
        losses = [chunk_loss(*chunk) for chunk in earlier]
    elif in_fp16 or recompute:
        # A gradient in fp16 must wait for the loss scale, so these logits are computed a second time.
        losses = [checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in earlier]
    else:
        losses = [_with_gradients_at_once(chunk_loss, earlier, parameters)]
    return torch.stack([*losses, chunk_loss(*last)]).sum()


def _with_gradients_at_once(
    chunk_loss: ChunkLoss, chunks: list[Chunk], parameters: Iterable[Tensor]
) -> Tensor:
    """The summed loss. Each chunk is differentiated while its logits exist, so none is computed twice."""
    weights = [parameter for parameter in parameters if parameter.requires_grad]
    gradients: dict[Tensor, Tensor] = {}
    losses = []
    for hidden, labels in chunks:
        leaf = hidden.detach().requires_grad_()
        loss = chunk_loss(leaf, labels)
        found = torch.autograd.grad(loss, [leaf, *weights], allow_unused=True)
        for tensor, gradient in zip([hidden, *weights], found, strict=True):
            if gradient is not None:
                gradients[tensor] = gradients[tensor].add_(gradient) if tensor in gradients else gradient
        losses.append(loss.detach())
    return _KnownGradients.apply(torch.stack(losses).sum(), list(gradients.values()), *gradients)


class _KnownGradients(torch.autograd.Function):
    """Ties a value to the tensors that it came from, given its gradient for each."""

    @staticmethod
    def forward(context: Any, value: Tensor, gradients: list[Tensor], *tensors: Tensor) -> Tensor:
        context.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, *(gradient * upstream for gradient in context.saved_tensors)
