"""Tokenises a corpus into JSONL shards and their index, holding out a validation split if asked.

Shards are written to a hidden folder and named after their content, and `index.json` is replaced last.
So a build that fails or is killed leaves an earlier one in the same folder whole.
"""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from data_tools.errors import ShardloopError
from data_tools.index import TEXT, Index, Shard, TableWriter, load_index, move_table, publish, seen_from
from data_tools.readers import Corpus
from data_tools.records import encode_record
from data_tools.storage import locked, sync
from data_tools.tokenizer import TokenizerInfo, describe, load_tokenizer

DEFAULT_SHARD_SIZE = 256 * 2**20
_CHARACTERS_PER_BATCH = 2**20


@dataclass
class Tally:
    empty_documents: int = 0
    unknown_tokens: int = 0


@dataclass(frozen=True)
class Built:
    train: Index
    valid: Index | None
    tally: Tally


def build(
    corpus: Corpus,
    tokenizer_dir: str,
    output_dir: Path,
    valid_fraction: float = 0.0,
    max_records: int | None = None,
    shard_size: int = DEFAULT_SHARD_SIZE,
) -> Built:
    tokenizer = load_tokenizer(tokenizer_dir)
    info = describe(tokenizer, tokenizer_dir)
    valid_dir, staging = output_dir / "valid", output_dir / ".building"
    with locked(output_dir / ".lock", f"another build is writing to {output_dir}; choose another folder"):
        earlier = _earlier_build(output_dir)
        replaces_valid = valid_fraction or (earlier and earlier.has_valid_split)
        earlier_valid = _earlier_build(valid_dir) if replaces_valid else None
        split = _Split(valid_fraction)
        try:
            while True:
                shutil.rmtree(staging, ignore_errors=True)
                train, valid = (_ShardWriter(staging / name, shard_size) for name in ("train", "valid"))
                tally = Tally()
                documents = corpus.documents("tokenising")
                for ids in islice(_tokenise(_batches(documents, max_records), tokenizer, tally), max_records):
                    split.deal(ids, train, valid)
                train.close()
                valid.close()
                if not train.shards and not valid.shards:
                    raise ShardloopError(f"{corpus}: no text; the corpus is empty")
                if not valid_fraction or (train.shards and valid.shards):
                    break
                split.fill_both_sides()
            # All shards are in place before either index changes.
            index = replace(train.move_to(output_dir, info), has_valid_split=bool(valid_fraction))
            valid_index = None
            if valid_fraction:
                valid_index = publish(valid.move_to(valid_dir, info), _files(earlier_valid))
            publish(index, _files(earlier))
            if earlier_valid and not valid_fraction:  # its records are now among those trained on
                for path in (earlier_valid.path, *_files(earlier_valid)):
                    path.unlink(missing_ok=True)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return Built(index, valid_index, tally)


def _earlier_build(folder: Path) -> Index | None:
    if not (folder / "index.json").exists():
        return None
    try:
        index = load_index(folder)
    except ShardloopError:
        index = None
    if index is None or index.kind != TEXT or any(path.parent != folder for path in _files(index)):
        raise ShardloopError(
            f"{folder / 'index.json'} is not from a build that this one can replace; "
            "delete it, or choose another --output_dir"
        )
    return index


def _files(index: Index | None) -> list[Path]:
    return [path for shard in index.shards for path in (shard.path, shard.table)] if index else []


def _tokenise(batches: Iterable[list[str]], tokenizer: Any, tally: Tally) -> Iterator[list[int]]:
    unknown = tokenizer.unk_token_id
    for batch in batches:
        encodings = tokenizer.backend_tokenizer.encode_batch_fast(batch, add_special_tokens=False)
        for document, encoding in zip(batch, encodings, strict=True):
            if (ids := encoding.ids) and not document.isspace():
                tally.unknown_tokens += ids.count(unknown)
                yield ids
            else:
                tally.empty_documents += 1


def _batches(documents: Iterable[str], longest: int | None) -> Iterator[list[str]]:
    """Enough text at once to keep the tokenizer's threads busy, and no more."""
    batch: list[str] = []
    size = 0
    for document in documents:
        batch.append(document)
        size += len(document) + 100  # a short document still costs an object
        if size >= _CHARACTERS_PER_BATCH or len(batch) == longest:
            yield batch
            batch, size = [], 0
    yield batch


class _ShardWriter:
    """Appends records to a shard until the next one would take it past `shard_size`."""

    def __init__(self, folder: Path, shard_size: int) -> None:
        folder.mkdir(parents=True)
        self.folder, self.shard_size = folder, shard_size
        self.shards: list[Shard] = []
        self._open: tuple[BinaryIO, TableWriter] | None = None
        self._max_id = 0

    def add(self, ids: list[int], line: bytes) -> None:
        if self._open and self._open[1].bytes + len(line) > self.shard_size:
            self.close()
        if not self._open:
            path = self.folder / f"shard-{len(self.shards):05d}.jsonl"
            self._open, self._max_id = (path.open("wb"), TableWriter(path.with_suffix(".idx"))), 0
        file, table = self._open
        file.write(line)
        table.add(line, len(ids))
        self._max_id = max(self._max_id, max(ids))

    def close(self) -> None:
        if self._open:
            (file, table), self._open = self._open, None
            file.close()
            sync(Path(file.name))
            self.shards.append(table.finish(Path(file.name), self._max_id))

    def move_to(self, folder: Path, info: TokenizerInfo) -> Index:
        folder.mkdir(exist_ok=True)
        moved = []
        for shard in self.shards:
            path = shard.path.replace(folder / f"{shard.path.stem}-{shard.sha256[:8]}.jsonl")
            moved.append(move_table(replace(shard, path=path), path.with_suffix(".idx")))
        return Index(folder / "index.json", TEXT, seen_from(folder, info), tuple(moved))


class _Split:
    """Sends a record to validation by a hash of its tokens, so duplicates always land on one side."""

    def __init__(self, fraction: float) -> None:
        self.fraction = fraction
        self.threshold = int(fraction * 2**64)
        self.lowest, self.highest = 2**64, 0
        self.by_tail = False

    def deal(self, ids: list[int], train: _ShardWriter, valid: _ShardWriter) -> None:
        if self.by_tail:
            if len(ids) < 2:
                raise ShardloopError("the corpus is a single token; leave out --valid_fraction")
            cut = min(max(round(len(ids) * (1 - self.fraction)), 1), len(ids) - 1)
            train.add(ids[:cut], encode_record(ids[:cut]))
            valid.add(ids[cut:], encode_record(ids[cut:]))
            return
        line = encode_record(ids)
        draw = int.from_bytes(hashlib.sha256(line).digest()[:8]) if self.fraction else 0
        self.lowest, self.highest = min(self.lowest, draw), max(self.highest, draw)
        (valid if draw < self.threshold else train).add(ids, line)

    def fill_both_sides(self) -> None:
        """A small corpus left one side empty: next time, give it one record, or a lone document's tail."""
        self.by_tail = self.lowest == self.highest
        self.threshold = min(max(self.threshold, self.lowest + 1), self.highest)
