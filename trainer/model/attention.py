"""Attention over sequences that lie end to end, each seeing only itself.

transformers lets us register the function that a model's attention layers call, and hands it any
extra argument of the model's forward. That is how the boundaries get here; the model is not changed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from trainer.model.kernels import Boundaries, Pattern, choose_kernel

PACKED = "shardloop_packed"
# Arguments that models pass along and that do not change the result. Any other might.
_HARMLESS = {
    "position_ids",
    "cache_position",
    "use_cache",
    "deterministic",
    "return_dict",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "logits_to_keep",
}


class NotPackable(Exception):
    """The model asks for something that the packed layout would not reproduce exactly."""


@torch.compiler.disable  # it needs the single lengths, which a compiled graph must not depend on
def packed_attention(
    module: nn.Module,
    query: Tensor,  # (1, heads, tokens, head size)
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    boundaries: Boundaries | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if boundaries is None:
        raise NotPackable("the sequence boundaries do not reach its attention")
    others["attention_mask"] = attention_mask
    if unknown := sorted(name for name in others.keys() - _HARMLESS if others[name] is not None):
        raise NotPackable(f"its attention takes {', '.join(unknown)}")
    causal = bool(getattr(module, "is_causal", True)) if is_causal is None else is_causal
    pattern = Pattern(causal, sliding_window, scaling, dropout)

    # Under autocast, rotary positions leave query and key in fp32 and value in half precision.
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    if (group := query.shape[1] // key.shape[1]) > 1:  # several query heads share a key head
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)

    kernel = choose_kernel(query, boundaries, pattern)
    output = kernel(query, key, value, boundaries, pattern).contiguous()
    # (1, tokens, heads, head size). With a tracked view, compiled code would depend on the shape behind it.
    return torch.ops.aten._unsafe_view(output, (1, *output.shape)), None


@contextmanager
def stock_attention(model: Any) -> Iterator[None]:
    """Lets the model be called as usual, `generate` included, in the middle of a packed run."""
    packed = model.config._attn_implementation == PACKED
    if packed:
        model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
    yield
    if packed:
        model.set_attn_implementation(PACKED)


AttentionInterface.register(PACKED, packed_attention)
