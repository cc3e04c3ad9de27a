"""Computes which sequences stand at any place in any epoch, from the records' lengths alone.

Each epoch permutes small blocks of records across all shards, groups the blocks into windows, and
shuffles the sequences within each window. So a corpus sorted by source is mixed, every record is used
once, any place is reached by a seek, and only one window is ever spelt out in memory.
"""

from collections.abc import Callable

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
        self._block_sizes = np.concatenate(sizes)  # in sequences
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

    def _enter_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            count = len(self._block_sizes)
            key = ("blocks", self.seed, epoch)
            self._blocks = permutation(key, count) if self.shuffle_blocks else np.arange(count)
            window_sizes = np.add.reduceat(self._block_sizes[self._blocks], self._window_blocks[:-1])
            self._window_starts = np.append(0, window_sizes.cumsum())
            self._epoch, self._window = epoch, None

    def _enter_window(self, epoch: int, window: int) -> None:
        if window != self._window:
            blocks = self._blocks[self._window_blocks[window] : self._window_blocks[window + 1]].tolist()
            spans = [(block * BLOCK, min((block + 1) * BLOCK, self.index.records)) for block in blocks]
            records = np.concatenate([np.arange(*span) for span in spans])
            counts = self.pieces(np.concatenate([self.index.lengths(*span) for span in spans]))
            piece = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            rows = np.column_stack([np.repeat(records, counts), piece])
            if self.shuffle_windows:
                rows = rows[permutation(("window", self.seed, epoch, window), len(rows))]
            self._window, self._rows = window, rows
