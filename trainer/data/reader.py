"""The masked-LM task: how a record becomes labelled sequences. It is cut, framed and masked.

order.py names the sequences; batch.py packs them.
"""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from data_tools.errors import ShardloopError
from data_tools.index import TEXT, Index
from data_tools.records import IGNORE, Record
from data_tools.tokenizer import TokenizerInfo
from trainer.data.masking import Masker

_CACHED_TOKENS = 2**25
_LONG_RECORD = 8  # sequences


@dataclass(frozen=True)
class Sequence:
    input_ids: np.ndarray
    token_type_ids: np.ndarray
    labels: np.ndarray  # what to predict at each position, or IGNORE


class MaskedReader:
    def __init__(
        self, index: Index, tokenizer: TokenizerInfo | None, max_length: int, probability: float, seed: int
    ) -> None:
        self.index, self.seed = index, seed
        self.masker = (
            Masker(tokenizer, probability) if tokenizer and "mask" in tokenizer.special_ids else None
        )
        # Users' own token records are complete as they stand; built text has no special tokens yet.
        frame = (tokenizer.prefix, tokenizer.suffix) if tokenizer and index.kind == TEXT else ([], [])
        self.prefix, self.suffix = (np.array(part, np.int64) for part in frame)
        self.room = max_length - len(self.prefix) - len(self.suffix)
        if self.room < 1:
            raise ShardloopError(
                f"--max_seq_length {max_length} leaves no room beside the special tokens; raise it"
            )
        self._long_records: OrderedDict[int, Record] = OrderedDict()
        self._cached_tokens = 0

    def pieces(self, lengths: np.ndarray) -> np.ndarray:
        """How many sequences each record gives. An empty record gives none."""
        return -(-lengths // self.room)

    def read(self, number: int, piece: int, epoch: int) -> Sequence:
        record = self._record(number)
        length = len(record["input_ids"])
        pieces = -(-length // self.room)
        span = slice(piece * length // pieces, (piece + 1) * length // pieces)  # even, so none is a stub

        ids = np.concatenate([self.prefix, record["input_ids"][span], self.suffix])
        types = record["token_type_ids"][span] if "token_type_ids" in record else np.zeros_like(ids)
        if "mlm_labels" in record:
            labels = record["mlm_labels"][span]
        elif self.masker:
            ids, labels = self.masker(ids, ("mask", self.seed, epoch, number, piece))
        else:
            labels = np.full_like(ids, IGNORE)
        return Sequence(ids, types, labels)

    def _record(self, number: int) -> Record:
        """A whole book may be one record. It is kept, or each of its sequences would parse it again."""
        if number in self._long_records:
            self._long_records.move_to_end(number)
            return self._long_records[number]
        shard, row = self.index.locate(number)
        record = shard.record(row)
        if len(record["input_ids"]) > _LONG_RECORD * self.room:
            while self._cached_tokens > _CACHED_TOKENS:
                self._cached_tokens -= len(self._long_records.popitem(last=False)[1]["input_ids"])
            self._long_records[number] = record
            self._cached_tokens += len(record["input_ids"])
        return record
