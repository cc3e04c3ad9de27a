"""Tokenises a corpus into JSONL shards and their index, holding out a validation split if asked.

Shards are written to a hidden folder and named after their content, and `index.json` is replaced last.
So a build that fails or is killed leaves an earlier one in the same folder whole.
"""

import logging
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from data_tools.chat import describe_counts
from data_tools.draft import SKIPPED, Draft
from data_tools.encoders import EMPTY, UNKNOWN, make_encoder
from data_tools.errors import ShardloopError
from data_tools.index import CHAT, SKIPPED_FILE, TEXT, Index, load_index, publish, seen_from
from data_tools.options import BuildOptions
from data_tools.readers import Corpus, Row
from data_tools.split import Split
from data_tools.storage import locked
from data_tools.tokenizer import describe

__all__ = ["DEFAULT_SHARD_SIZE", "BuildOptions", "Built", "build"]

log = logging.getLogger("shardloop")

DEFAULT_SHARD_SIZE = 256 * 2**20
_CHARACTERS_PER_BATCH = 2**20


@dataclass(frozen=True)
class Built:
    train: Index
    valid: Index | None
    counts: Counter[str]

    def summary(self) -> list[str]:
        """Also warns of what looks wrong."""
        indexes = [self.train, self.valid] if self.valid else [self.train]
        lines = [index.summary() for index in indexes]
        unknown = self.counts[UNKNOWN] / sum(index.tokens for index in indexes)
        if self.train.kind == CHAT:
            chats = Counter({k: n for k, n in self.counts.items() if k not in (UNKNOWN, SKIPPED)})
            lines += [describe_counts(chats), f"unknown tokens: {unknown:.2%}"]
        else:
            lines.append(f"unknown tokens: {unknown:.2%}; empty documents left out: {self.counts[EMPTY]:,}")
        if skipped := self.counts[SKIPPED]:
            lines.append(
                f"bad rows skipped: {skipped:,}, listed in {self.train.path.with_name(SKIPPED_FILE)}"
            )
        if unknown > 0.05:
            log.warning("so many unknown tokens suggest a tokenizer that was made for other text")
        return lines


def build(
    corpus: Corpus,
    tokenizer: Any,
    tokenizer_dir: str,
    output_dir: Path,
    options: BuildOptions,
    shard_size: int = DEFAULT_SHARD_SIZE,
) -> Built:
    info = describe(tokenizer, tokenizer_dir)
    if options.min_tokens and corpus.kind != TEXT:
        raise ShardloopError(
            f"{corpus}: --min_tokens joins text, and these are {corpus.kind} records; leave it out"
        )
    encoder, chat = make_encoder(corpus.kind, tokenizer, options)
    newline = tokenizer.backend_tokenizer.encode("\n", add_special_tokens=False).ids
    glue = [] if tokenizer.unk_token_id in newline else newline
    valid_dir, staging = output_dir / "valid", output_dir / ".building"
    with locked(output_dir / ".lock", f"another build is writing to {output_dir}; choose another folder"):
        earlier = _earlier_build(output_dir)
        replaces_valid = options.valid_fraction or (earlier and earlier.has_valid_split)
        earlier_valid = _earlier_build(valid_dir) if replaces_valid else None
        split = Split.of(options.valid_fraction)
        try:
            while True:
                shutil.rmtree(staging, ignore_errors=True)
                draft = Draft(staging, corpus, options, split, shard_size, glue)
                for batch in _batches(corpus.rows("tokenising"), options.max_records):
                    for row, result in zip(batch, encoder([row[3] for row in batch]), strict=True):
                        if not draft.is_full:
                            draft.add(row, result)
                    if draft.is_full:
                        break
                draft.finish()
                if not draft.records:
                    raise ShardloopError(f"{corpus}: no text; the corpus is empty")
                if not split.fraction or (draft.train.shards and draft.valid.shards):
                    break
                split = split.with_both_sides_filled()
                if split.by_tail and corpus.kind != TEXT:
                    raise ShardloopError(f"{corpus}: only one distinct record; leave out --valid_fraction")
            # All shards are in place before either index changes.
            shards = draft.train.move_to(output_dir)
            index = Index(
                output_dir / "index.json",
                corpus.kind,
                seen_from(output_dir, info),
                shards,
                bool(split.fraction),
                chat,
            )
            valid = None
            if split.fraction:
                valid = replace(
                    index,
                    path=valid_dir / "index.json",
                    shards=draft.valid.move_to(valid_dir),
                    tokenizer=seen_from(valid_dir, info),
                    has_valid_split=False,
                )
                publish(valid, _files(earlier_valid))
            publish(index, _files(earlier))
            if draft.counts[SKIPPED]:
                (staging / SKIPPED_FILE).replace(output_dir / SKIPPED_FILE)
            if earlier_valid and not valid:  # its records are now among those trained on
                for path in (earlier_valid.path, *_files(earlier_valid)):
                    path.unlink(missing_ok=True)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return Built(index, valid, draft.counts)


def _earlier_build(folder: Path) -> Index | None:
    if not (folder / "index.json").exists():
        return None
    try:
        index = load_index(folder)
    except ShardloopError:
        index = None
    if index is None or not index.tokenizer or any(path.parent != folder for path in _files(index)):
        raise ShardloopError(
            f"{folder / 'index.json'} is not from a build that this one can replace; "
            "delete it, or choose another --output_dir"
        )
    return index


def _files(index: Index | None) -> list[Path]:
    return [path for shard in index.shards for path in (shard.path, shard.table)] if index else []


def _batches(rows: Iterable[Row], longest: int | None) -> Iterator[list[Row]]:
    """Enough text at once to keep the tokenizer's threads busy, and no more."""
    batch: list[Row] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += (
            len(row[3]) + 100 if isinstance(row[3], str) else 4096
        )  # a short document still costs an object
        if size >= _CHARACTERS_PER_BATCH or len(batch) == longest:
            yield batch
            batch, size = [], 0
    yield batch
