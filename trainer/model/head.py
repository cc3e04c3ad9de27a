"""The output head and the loss, on labelled positions only and in chunks.

The (tokens, vocabulary) matrix would be a run's largest tensor by far, and a masked LM needs 15% of it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from data_tools.records import IGNORE
from trainer.model.cross_entropy import CrossEntropy, cross_entropy_sum
from trainer.model.loading import vocab_size

LOGITS_PER_CHUNK = 2**26  # 256 MB in fp32
_LARGER_ON_A_GPU = 4  # where each chunk costs the host as much time, however small it is

Chunk = tuple[Tensor, Tensor]  # hidden states and their labels


@dataclass(frozen=True)
class Lockstep:
    """For an engine whose ranks must all run the head equally often."""

    most_labels: int  # of any rank's micro-batch
    recompute: bool  # if the weights cannot be differentiated ahead of the backward pass


def run_head(model: Any, body_output: Any, **options: Any) -> Any:
    """Runs the model's own forward with `body_output` standing in for its body, whatever its head is."""
    body, hidden = model.base_model, body_output.last_hidden_state
    body.forward = lambda *args, **kwargs: body_output
    try:
        return model(input_ids=hidden.new_zeros(hidden.shape[:2], dtype=torch.long), **options)
    finally:
        del body.forward


def head_logits(model: Any, output_type: type, hidden: Tensor) -> Tensor:  # (rows, vocabulary)
    return run_head(model, output_type(last_hidden_state=hidden[None])).logits.squeeze(0)


def align_vocabulary(model: Any, multiple: int = 64) -> None:
    """Tensor cores are slow on GPT-2's odd 50,257 columns. The product is padded; the weights are not."""
    output = model.get_output_embeddings()
    if type(output) is torch.nn.Linear and (extra := -output.out_features % multiple):

        def forward(input: Tensor) -> Tensor:
            bias = None if output.bias is None else F.pad(output.bias, (0, extra))
            return F.linear(input, F.pad(output.weight, (0, 0, 0, extra)), bias)[..., :-extra]

        output.forward = forward  # type: ignore[method-assign]


def head_loss(
    model: Any,
    output_type: type,
    hidden: Tensor,
    labels: Tensor,
    cross_entropy: CrossEntropy,
    lockstep: Lockstep | None,
) -> Tensor:
    def chunk_loss(hidden: Tensor, labels: Tensor) -> Tensor:
        summed = cross_entropy if len(labels) > 1 else cross_entropy_sum  # one row would be compiled anew
        return summed(head_logits(model, output_type, hidden), labels)

    rows = max(LOGITS_PER_CHUNK * (_LARGER_ON_A_GPU if hidden.is_cuda else 1) // vocab_size(model), 1)
    chunks = list(zip(hidden.split(rows), labels.split(rows), strict=True))
    if lockstep:
        ignored = torch.full_like(labels[:1], IGNORE)
        chunks += [(hidden[:1], ignored) for _ in range(-(-lockstep.most_labels // rows) - len(chunks))]
    # The last chunk is the first that the backward pass needs, so it alone keeps its logits.
    *earlier, last = chunks
    device = hidden.device.type
    in_fp16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
    if not (earlier and torch.is_grad_enabled()):
        losses = [chunk_loss(*chunk) for chunk in earlier]
    elif in_fp16 or (lockstep and lockstep.recompute):
        # A gradient in fp16 must wait for the loss scale, so these logits are computed a second time.
        losses = [checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in earlier]
    else:
        losses = [_with_gradients_at_once(chunk_loss, earlier, model.parameters())]
    return torch.stack([*losses, chunk_loss(*last)]).sum()


def _with_gradients_at_once(
    chunk_loss: Callable[..., Tensor], chunks: list[Chunk], parameters: Any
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
