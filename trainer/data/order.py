"""Computes which sequences stand at any place in any epoch, from the records' lengths alone.

Each epoch permutes small blocks of records across all shards, groups the blocks into windows, and
shuffles the sequences within each window. So a corpus sorted by source is mixed, every record is used
once, any place is reached by a seek, and only one window is ever spelt out in memory.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from data_tools.index import Index
from trainer.data.randomness import permutation

BLOCK = 32  # records
_RECORDS_PER_READ = BLOCK * 2**12


class Order:
    """A sequence is named by a row (record, piece). `pieces` tells from lengths how many each record has."""

    def __init__(
        self,
        index: Index,
        pieces: Callable[[np.ndarray], np.ndarray],
        seed: int,
        window: int,  # records that are shuffled together; 0 or 1 shuffles none
        shuffle_blocks: bool = True,
    ) -> None:
        self.index, self.pieces, self.seed = index, pieces, seed
        self.shuffle_blocks, self.shuffle_windows = shuffle_blocks, window > 1

        sizes = []
        for start in range(0, index.records, _RECORDS_PER_READ):
            counts = pieces(index.lengths(start, min(start + _RECORDS_PER_READ, index.records)))
            sizes.append(np.add.reduceat(counts, range(0, len(counts), BLOCK)))
        self._block_sizes = np.concatenate(sizes)  # in pieces
        self.size = int(self._block_sizes.sum())  # sequences in an epoch

        # Windows are equally large, so that the last is not a small and badly mixed remainder.
        blocks = len(self._block_sizes)
        windows = -(-blocks // max(window // BLOCK, 1))
        self._window_blocks = np.arange(windows + 1) * blocks // windows
        self._epoch: int | None = None
        self._window: int | None = None

    def sequences(self, epoch: int, start: int, stop: int) -> np.ndarray:  # (stop - start, 2)
        self._enter_epoch(epoch)
        parts = [np.empty((0, 2), np.int64)]
        while start < stop:
            window = int(self._window_starts.searchsorted(start, side="right")) - 1
            self._enter_window(epoch, window)
            first = self._window_starts[window]
            parts.append(self._rows[start - first : stop - first])
            start = self._window_starts[window + 1]
        return np.concatenate(parts)

    def records(self, epoch: int, row: list[int]) -> list[int]:
        """Those that a sequence is made of."""
        return row[:1]

    def _enter_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            count = len(self._block_sizes)
            key = ("blocks", self.seed, epoch)
            self._blocks = permutation(key, count) if self.shuffle_blocks else np.arange(count)
            self._window_starts = self._place_windows()
            self._epoch, self._window = epoch, None

    def _enter_window(self, epoch: int, window: int) -> None:
        if window != self._window:
            rows = self._window_rows(window)
            if self.shuffle_windows:
                rows = rows[permutation(("window", self.seed, epoch, window), len(rows))]
            self._window, self._rows = window, rows

    def _place_windows(self) -> np.ndarray:
        """The number of each window's first sequence, and then the epoch's size."""
        return np.append(
            0, np.add.reduceat(self._block_sizes[self._blocks], self._window_blocks[:-1]).cumsum()
        )

    def _window_rows(self, window: int) -> np.ndarray:
        places = range(self._window_blocks[window], self._window_blocks[window + 1])
        records, counts = map(np.concatenate, zip(*map(self._block, places), strict=True))
        piece = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return np.column_stack([np.repeat(records, counts), piece])

    def _block(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        """The records of the block at this place in the epoch, and the pieces of each."""
        start = int(self._blocks[place]) * BLOCK
        stop = min(start + BLOCK, self.index.records)
        return np.arange(start, stop), self.pieces(self.index.lengths(start, stop))


def strides(tokens: Any, length: int, stride: int) -> Any:
    """How many sequences `[i * stride, i * stride + length)` it takes to reach the end of so many tokens."""
    return (tokens > 0) * (1 + np.maximum(-((length - tokens) // stride), 0))


class StreamOrder(Order):
    """For causal pretraining: an epoch's blocks are one stream of tokens, with a separator after each record.

    A sequence is named by a row (its start in the stream, 0), and is shuffled with the window that it
    starts in. It runs on into the next window if it must, so an epoch has only one short tail.
    """

    def __init__(
        self, index: Index, length: int, stride: int, seed: int, window: int, shuffle_blocks: bool = True
    ) -> None:
        super().__init__(index, _with_separator, seed, window, shuffle_blocks)  # here a piece is a token
        self.length, self.stride, self.tokens = length, stride, self.size
        self.size = int(strides(self.tokens, length, stride))

    def spans(self, epoch: int, start: int) -> list[tuple[int, slice]]:
        """The part of each record, with its separator, that the sequence at `start` covers."""
        self._enter_epoch(epoch)
        stop, spans = min(start + self.length, self.tokens), []
        while start < stop:
            place = int(self._block_starts.searchsorted(start, side="right")) - 1
            records, counts = self._block(place)
            ends = self._block_starts[place] + counts.cumsum()
            for record, begin, end in zip(
                records.tolist(), (ends - counts).tolist(), ends.tolist(), strict=True
            ):
                if start < min(end, stop):
                    spans.append((record, slice(start - begin, min(end, stop) - begin)))
                    start = end
        return spans

    def records(self, epoch: int, row: list[int]) -> list[int]:
        return [record for record, _ in self.spans(epoch, row[0])]

    def _place_windows(self) -> np.ndarray:
        self._block_starts = np.append(0, self._block_sizes[self._blocks].cumsum())
        return np.minimum(-(-self._block_starts[self._window_blocks] // self.stride), self.size)

    def _window_rows(self, window: int) -> np.ndarray:
        starts = np.arange(*self._window_starts[window : window + 2]) * self.stride
        return np.column_stack([starts, np.zeros_like(starts)])


def _with_separator(lengths: np.ndarray) -> np.ndarray:
    return lengths + (lengths > 0)
