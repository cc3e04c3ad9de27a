"""What attention must know of a micro-batch: where its sequences are, and who may look at whom in them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Boundaries(NamedTuple):
    """The lengths are in a tensor, so that one compiled graph serves all micro-batches."""

    offsets: Tensor  # (sequences + 1,), int32: where each sequence starts, and where the last one ends
    longest: int  # no sequence is longer
    has_fixed_shape: bool = False  # all sequences have that length, as in nearly every step of the run


class Pattern(NamedTuple):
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


class PaddedRows:
    """Moves values between the packed layout and one with a sequence a row, without asking a GPU anything."""

    def __init__(self, offsets: Tensor, longest: int, tokens: int) -> None:
        self.real = torch.arange(longest, device=offsets.device) < offsets.diff()[:, None]  # not padding
        self.slots = torch.nonzero_static(self.real.flatten(), size=tokens)[:, 0]  # each token's place

    def pad(self, flat: Tensor, value: int = 0) -> Tensor:  # (tokens, ...) -> (sequences, longest, ...)
        rows = flat.new_full((self.real.numel(), *flat.shape[1:]), value)
        return rows.index_copy(0, self.slots, flat).unflatten(0, self.real.shape)

    def unpad(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1).index_select(0, self.slots)
