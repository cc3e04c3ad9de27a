"""The output head and the loss, on labelled positions only and in chunks.

A masked LM labels 15% of its tokens, and the (tokens, vocabulary) matrix is its largest tensor by far.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from data_tools.records import IGNORE

LOGITS_PER_CHUNK = 2**26  # 256 MB in fp32


def head_logits(model: Any, output_type: type, hidden: Tensor) -> Tensor:  # (rows, vocabulary)
    """Runs the model's own forward with `hidden` standing in for its body, whatever its head is made of."""
    body = model.base_model
    body.forward = lambda *args, **kwargs: output_type(last_hidden_state=hidden[None])
    try:
        return model(input_ids=hidden.new_zeros(1, len(hidden), dtype=torch.long)).logits.squeeze(0)
    finally:
        del body.forward


def cross_entropy_sum(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels, ignore_index=IGNORE, reduction="sum")


def head_loss(model: Any, output_type: type, hidden: Tensor, labels: Tensor) -> Tensor:
    def chunk_loss(hidden: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy_sum(head_logits(model, output_type, hidden), labels)

    rows = max(LOGITS_PER_CHUNK // model.config.vocab_size, 1)
    *earlier, last = zip(hidden.split(rows), labels.split(rows), strict=True)
    # Earlier chunks drop their logits, and compute them again in the backward pass. The last is the
    # first that the backward pass needs, so it keeps them: a batch of one chunk repeats nothing.
    losses = [checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in earlier]
    return torch.stack([*losses, chunk_loss(*last)]).sum()
