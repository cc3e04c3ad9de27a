"""Attention within packed sequences where there is no FlashAttention: on a CPU, an older GPU, or in fp32.

attention.py calls `fallback`, or in a compiled graph the same as one opaque operator.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.model.boundaries import Boundaries, PaddedRows, Pattern
from trainer.model.cpu_dropout import draw_kept


def fallback(
    query: Tensor,  # (tokens, heads, head size)
    key: Tensor,
    value: Tensor,
    boundaries: Boundaries,
    pattern: Pattern,
    quick_dropout: bool = False,
) -> Tensor:
    if (group := query.shape[1] // key.shape[1]) > 1:  # several query heads share a key head
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    sequences, longest = len(boundaries.offsets) - 1, boundaries.longest
    if query.is_cpu:
        return by_length(query, key, value, boundaries.offsets.diff().tolist(), pattern, quick_dropout)
    if len(query) == sequences * longest:
        return by_length(query, key, value, [longest] * sequences, pattern)
    return on_padded_rows(query, key, value, boundaries, pattern)


def by_length(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: list[int],
    pattern: Pattern,
    quick_dropout: bool = False,
) -> Tensor:
    """One call for each run of equally long sequences: for a CPU, where a call is cheap, or a single run."""
    shapes = [(len(list(run)), length) for length, run in groupby(lengths)]
    attend = _by_torch
    if quick_dropout and pattern.dropout:  # a long sequence at a time, to stay within the cache
        shapes = [
            part for n, length in shapes for part in ([(1, length)] * n if length > 128 else [(n, length)])
        ]
        attend = _by_hand

    def one_call(shape: tuple[int, int], *parts: Tensor) -> Tensor:
        mask = pattern.mask(shape[1], query.device) if pattern.cuts(shape[1]) else None
        q, k, v = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
        return attend(q, k, v, pattern, mask).transpose(1, 2).flatten(0, 1)

    if len(shapes) == 1:  # without the copies of splitting and joining
        return one_call(shapes[0], query, key, value)
    sizes = [count * length for count, length in shapes]
    return torch.cat(list(map(one_call, shapes, query.split(sizes), key.split(sizes), value.split(sizes))))


def on_padded_rows(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, pattern: Pattern
) -> Tensor:
    """One call, for a GPU. The rest of the model sees no padding."""
    rows = PaddedRows(boundaries.offsets, boundaries.longest, len(query))
    # A padding query may look anywhere that the pattern allows, so that no row of scores is empty.
    mask = pattern.mask(boundaries.longest, query.device) & (rows.real[:, None, :] | ~rows.real[:, :, None])
    q, k, v = (rows.pad(tensor).transpose(1, 2) for tensor in (query, key, value))
    return rows.unpad(_by_torch(q, k, v, pattern, mask[:, None]).transpose(1, 2))


def _by_torch(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, mask: Tensor | None) -> Tensor:
    """All are (sequences, heads, length, head size). A mask takes the place of `causal` and `window`."""
    causal = pattern.causal and mask is None
    return F.scaled_dot_product_attention(
        query, key, value, mask, pattern.dropout, causal, scale=pattern.scale
    )


def _by_hand(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, mask: Tensor | None) -> Tensor:
    """The same, for a CPU. With dropout torch has no fused kernel there, and ours is the cheaper draw."""
    scores = (query * (pattern.scale or query.shape[-1] ** -0.5)) @ key.mT  # (sequences, heads, query, key)
    if mask is None and pattern.causal:
        mask = pattern.mask(scores.shape[-1], scores.device)
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    kept, factor = draw_kept(scores.shape, pattern.dropout)
    return (scores.softmax(-1) * kept) @ value * factor


# The compiler does not look into a custom operator, so the code above may depend on the single lengths.
# The price is that autograd does not look either: the backward operator runs the forward pass again.

_SETTINGS = (
    "Tensor offsets, SymInt longest, bool causal, int? window, float? scale, float dropout, bool quick"
)


@torch.library.custom_op(
    "shardloop::attention",
    mutates_args=(),
    schema=f"(Tensor query, Tensor key, Tensor value, {_SETTINGS}) -> (Tensor, Tensor)",
    tags=[torch.Tag.nondeterministic_seeded],
)
def fallback_operator(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    """Also returns the seed of its dropout, with which the backward operator drops the same scores."""
    seed = torch.randint(2**62, ())
    with _seeded(seed, query.device):
        return _unpacked(query, key, value, *settings).contiguous(), seed


@torch.library.custom_op(
    "shardloop::attention_backward",
    mutates_args=(),
    schema=f"(Tensor upstream, Tensor seed, Tensor query, Tensor key, Tensor value, {_SETTINGS}) -> Tensor[]",
)
def _backward_operator(upstream: Tensor, seed: Tensor, *inputs: Any) -> list[Tensor]:
    with _seeded(seed, upstream.device):
        backward = torch.func.vjp(lambda *tensors: _unpacked(*tensors, *inputs[3:]), *inputs[:3])[1]
    return [gradient.contiguous() for gradient in backward(upstream)]


def _unpacked(*inputs: Any) -> Tensor:
    query, key, value, offsets, longest, *pattern, quick_dropout = inputs
    with torch.autocast(query.device.type, enabled=False):  # as in the backward pass
        return fallback(query, key, value, Boundaries(offsets, longest), Pattern(*pattern), quick_dropout)


@contextmanager
def _seeded(seed: Tensor, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        (torch.cuda if device.type == "cuda" else torch.default_generator).manual_seed(int(seed))
        yield


@fallback_operator.register_fake
def _output_shapes(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(*query.shape[:2], value.shape[2]), torch.empty((), dtype=torch.long)


@_backward_operator.register_fake
def _gradient_shapes(upstream: Tensor, seed: Tensor, *inputs: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs[:3]]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:4])
    ctx.settings = inputs[4:]


def _backward(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    gradients = _backward_operator(upstream, *ctx.saved_tensors, *ctx.settings)
    return *gradients, None, *(None for _ in ctx.settings)


fallback_operator.register_autograd(_backward, setup_context=_keep_inputs)
