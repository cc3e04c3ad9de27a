"""Three ways to compute attention within sequences that lie end to end, with one result.

attention.py hands them a layer's tensors. Each kernel takes and returns (tokens, heads, head size).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from data_tools.errors import first_line
from trainer.model.dropout import draw_kept

flash_works = True  # until `try_flash` finds otherwise


@dataclass(frozen=True)
class Boundaries:
    """The lengths of a micro-batch's sequences, and what the kernels derive from them once for all layers."""

    lengths: tuple[int, ...]
    device: torch.device
    quick_dropout: bool = False

    @cached_property
    def offsets(self) -> Tensor:  # (sequences + 1,)
        ends = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32)
        return ends.to(self.device, non_blocking=True)

    @cached_property
    def real(self) -> Tensor:  # (sequences, longest): where a padded row would hold tokens
        return torch.arange(max(self.lengths), device=self.device) < self.offsets.diff()[:, None]

    @cached_property
    def slots(self) -> Tensor:  # (tokens,): each token's place in the flattened rows
        return torch.nonzero_static(self.real.flatten(), size=sum(self.lengths))[:, 0]

    def pad(self, flat: Tensor, value: int = 0) -> Tensor:  # (tokens, ...) -> (sequences, longest, ...)
        rows = flat.new_full((self.real.numel(), *flat.shape[1:]), value)
        return rows.index_copy(0, self.slots, flat).unflatten(0, self.real.shape)

    def unpad(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1).index_select(0, self.slots)


@dataclass(frozen=True)
class Pattern:
    """Who may look at whom within one sequence, and how the scores are treated."""

    causal: bool
    window: int | None  # positions i and j see each other if |i - j| < window
    scale: float | None
    dropout: float

    def mask(self, length: int, device: torch.device) -> Tensor:  # (query, key)
        positions = torch.arange(length, device=device)
        behind = positions[:, None] - positions
        near = behind.abs() < (self.window or length)
        return near & (behind >= 0) if self.causal else near

    def cuts(self, length: int) -> bool:
        return self.window is not None and self.window < length

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """All are (sequences, length, heads, head size). A mask takes the place of `causal` and `window`."""
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        causal = self.causal and mask is None
        output = F.scaled_dot_product_attention(
            query, key, value, mask, self.dropout, causal, scale=self.scale
        )
        return output.transpose(1, 2)

    def attend_by_hand(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """The same, for a CPU. With dropout torch has no fused kernel there, and ours is the cheaper draw."""
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        scores = (query * (self.scale or query.shape[-1] ** -0.5)) @ key.mT  # (sequences, heads, query, key)
        if mask is None and self.causal:
            mask = self.mask(scores.shape[-1], scores.device)
        if mask is not None:
            scores.masked_fill_(~mask, -torch.inf)
        kept, factor = draw_kept(scores.shape, self.dropout)
        return ((scores.softmax(-1) * kept) @ value * factor).transpose(1, 2)


def choose_kernel(query: Tensor, boundaries: Boundaries, pattern: Pattern) -> Callable[..., Tensor]:
    if not query.is_cuda or (len(boundaries.lengths) > 1 and len(set(boundaries.lengths)) == 1):
        return by_length
    return jagged if _suits_flash(query, boundaries, pattern) else dense


def by_length(query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, pattern: Pattern) -> Tensor:
    """One call for each run of equally long sequences: for a CPU, where a call is cheap, or a single run."""
    shapes = [(len(list(run)), length) for length, run in groupby(boundaries.lengths)]
    attend = pattern.attend
    if boundaries.quick_dropout and pattern.dropout:  # a long sequence at a time, to stay within the cache
        shapes = [
            part for n, length in shapes for part in ([(1, length)] * n if length > 128 else [(n, length)])
        ]
        attend = pattern.attend_by_hand

    def one_call(shape: tuple[int, int], *parts: Tensor) -> Tensor:
        mask = pattern.mask(shape[1], query.device) if pattern.cuts(shape[1]) else None
        q, k, v = (part.unflatten(0, shape) for part in parts)
        return attend(q, k, v, mask).flatten(0, 1)

    if len(shapes) == 1:  # without the copies of splitting and joining
        return one_call(shapes[0], query, key, value)
    sizes = [count * length for count, length in shapes]
    return torch.cat(list(map(one_call, shapes, query.split(sizes), key.split(sizes), value.split(sizes))))


def jagged(query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, pattern: Pattern) -> Tensor:
    """For a GPU with FlashAttention: one call, with the boundaries as offsets."""
    # The operator behind `varlen_attn`, which has no dropout, and behind SDPA on nested tensors, whose
    # Python costs the host more time than the kernel takes.
    offsets, longest = boundaries.offsets, max(boundaries.lengths)
    query, key, value = (tensor.contiguous() for tensor in (query, key, value))
    places = (offsets, offsets, longest, longest)
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *places, pattern.dropout, pattern.causal, False, scale=pattern.scale
    )[0]


def dense(query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, pattern: Pattern) -> Tensor:
    """For other GPUs, fp32 and windows: one call on padded rows. The rest of the model sees no padding."""
    real = boundaries.real
    # A padding query may look anywhere that the pattern allows, so that no row of scores is empty.
    mask = pattern.mask(real.shape[1], query.device) & (real[:, None, :] | ~real[:, :, None])
    output = pattern.attend(boundaries.pad(query), boundaries.pad(key), boundaries.pad(value), mask[:, None])
    return boundaries.unpad(output)


def try_flash(device: torch.device, dtype: torch.dtype) -> str | None:
    """Some builds of torch lack the kernel. Returns what went wrong, and `dense` is then used instead."""
    global flash_works
    boundaries, pattern = Boundaries((3, 9), device), Pattern(True, None, None, 0.0)
    tensor = torch.arange(12 * 2 * 64, device=device).sin().view(12, 2, 64).to(dtype).requires_grad_()
    if not _suits_flash(tensor, boundaries, pattern):
        return None
    try:
        outputs = [kernel(tensor, tensor, tensor, boundaries, pattern) for kernel in (jagged, dense)]
        results = [(output, *torch.autograd.grad(output.sum(), tensor)) for output in outputs]
        torch.testing.assert_close(results[0], results[1], rtol=0.1, atol=0.1)
    except (RuntimeError, AssertionError) as error:
        flash_works = False
        return first_line(error)
    return None


def _suits_flash(query: Tensor, boundaries: Boundaries, pattern: Pattern) -> bool:
    head_size = query.shape[-1]
    return (
        flash_works
        and query.dtype in (torch.float16, torch.bfloat16)
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
        and head_size % 8 == 0
        and head_size <= 128
        and not pattern.cuts(max(boundaries.lengths))
    )
