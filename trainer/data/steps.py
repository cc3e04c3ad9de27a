"""Cuts the order into steps, each step into micro-batches, and deals those to the ranks.

A step and its micro-batches are the same on any number of ranks; only the dealing differs.
"""

from dataclasses import dataclass

import numpy as np

from trainer.data.batch import Batch, filler, pack
from trainer.data.order import Order
from trainer.data.randomness import seed_for
from trainer.data.reader import Reader, Sequence


@dataclass(frozen=True)
class Steps:
    """Steps and epochs count from 1."""

    order: Order
    reader: Reader
    global_batch_size: int
    batch_size: int
    rank: int
    rank_count: int

    @property
    def per_epoch(self) -> int:
        return -(-self.order.size // self.global_batch_size)

    def locate(self, step: int) -> tuple[int, np.ndarray]:
        """The epoch of a step, and the rows that name its sequences. An epoch's last step may be short."""
        epochs_done, steps_done = divmod(step - 1, self.per_epoch)
        start = steps_done * self.global_batch_size
        stop = min(start + self.global_batch_size, self.order.size)
        return epochs_done + 1, self.order.sequences(epochs_done + 1, start, stop)

    def read(self, epoch: int, rows: np.ndarray) -> list[Sequence]:
        return self.reader.read_all(rows.tolist(), epoch) if len(rows) else []

    def micro_batches(self, step: int) -> list[Batch]:
        """This rank's share. All ranks get equally many, since each backward pass may be a collective."""
        epoch, rows = self.locate(step)
        rounds = -(-len(rows) // (self.batch_size * self.rank_count))
        batches = []
        for number in range(self.rank, rounds * self.rank_count, self.rank_count):
            if sequences := self.read(epoch, rows[number * self.batch_size : (number + 1) * self.batch_size]):
                batches.append(pack(sequences, seed_for(("dropout", self.order.seed, step, number))))
            else:
                batches.append(filler(self.read(epoch, rows[:1])[0]))
        return batches

    def filler(self) -> Batch:
        return filler(self.read(1, self.order.sequences(1, 0, 1))[0])

    def place(self, record: int) -> str:
        shard, row = self.order.index.locate(record)
        return shard.place(row)
