"""The tasks: how records become labelled sequences. Nothing else tells a masked from a causal run.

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
from trainer.data.order import StreamOrder, strides

_CACHED_TOKENS = 2**25
_LONG_RECORD = 8  # sequences


@dataclass(frozen=True)
class Sequence:
    input_ids: np.ndarray
    token_type_ids: np.ndarray
    labels: np.ndarray  # what to predict at each position, or IGNORE
    cuts: tuple[int, ...] = ()  # where attention and positions start afresh


class Reader:
    def __init__(self, index: Index, room: int) -> None:
        self.index, self.room = index, room  # a sequence holds this many of a record's tokens
        self._long_records: OrderedDict[int, Record] = OrderedDict()
        self._cached_tokens = 0

    def read(self, number: int, piece: int, epoch: int) -> Sequence:
        raise NotImplementedError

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


class MaskedReader(Reader):
    """Masked LM: a record is cut, framed and masked."""

    def __init__(
        self, index: Index, tokenizer: TokenizerInfo | None, max_length: int, probability: float, seed: int
    ) -> None:
        self.seed = seed
        self.masker = (
            Masker(tokenizer, probability) if tokenizer and "mask" in tokenizer.special_ids else None
        )
        # Users' own token records are complete as they stand; built text has no special tokens yet.
        frame = (tokenizer.prefix, tokenizer.suffix) if tokenizer and index.kind == TEXT else ([], [])
        self.prefix, self.suffix = (np.array(part, np.int64) for part in frame)
        super().__init__(index, max_length - len(self.prefix) - len(self.suffix))
        if self.room < 1:
            raise ShardloopError(
                f"--max_seq_length {max_length} leaves no room beside the special tokens; raise it"
            )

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


class StreamReader(Reader):
    """Causal LM on text: a stretch of the stream of documents, each followed by the separator."""

    def __init__(self, order: StreamOrder, separator: int, isolate_documents: bool) -> None:
        super().__init__(order.index, order.length)
        self.order, self.separator, self.isolate_documents = order, separator, isolate_documents

    def read(self, number: int, piece: int, epoch: int) -> Sequence:
        parts = []
        for record, span in self.order.spans(epoch, number):
            ids = self._record(record)["input_ids"]
            parts.append(np.append(ids[span], self.separator) if span.stop > len(ids) else ids[span])
        ids = np.concatenate(parts)
        cuts = np.cumsum([len(part) for part in parts[:-1]]).tolist() if self.isolate_documents else []
        return next_token(ids, ids, tuple(cuts))


class LabelledReader(Reader):
    """Causal LM on records that are complete as they stand: chats, and users' own tokens."""

    def __init__(self, index: Index, length: int, stride: int) -> None:
        super().__init__(index, length)
        self.stride = stride

    def pieces(self, lengths: np.ndarray) -> np.ndarray:
        return strides(lengths, self.room, self.stride)

    def read(self, number: int, piece: int, epoch: int) -> Sequence:
        record, span = self._record(number), slice(piece * self.stride, piece * self.stride + self.room)
        return next_token(record["input_ids"][span], record.get("labels", record["input_ids"])[span])


def next_token(ids: np.ndarray, labels: np.ndarray, cuts: tuple[int, ...] = ()) -> Sequence:
    """Each position predicts the label of the one after it. Nothing is predicted across a cut."""
    shifted = np.append(labels[1:], IGNORE)
    shifted[[cut - 1 for cut in cuts]] = IGNORE
    return Sequence(ids, np.zeros_like(ids), shifted, cuts)
