"""Measures an index for `inspect`, in bounded memory: lengths and duplicates from its tables alone."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

import numpy as np

from data_tools.index import TEXT, Index
from data_tools.records import IGNORE, LABEL_FIELDS

_ROWS_PER_READ = 2**18
_MOST_CHECKSUMS = 2**22  # held at once
_MOST_TOKENS, _MOST_RECORDS = 2**24, 2**16  # read from the shards


def _tables(index: Index) -> Iterator[np.ndarray]:
    for shard in index.shards:
        for start in range(0, shard.records, _ROWS_PER_READ):
            yield shard.rows(start, min(start + _ROWS_PER_READ, shard.records))


def count_lengths(index: Index) -> Counter[int]:
    counts: Counter[int] = Counter()
    for rows in _tables(index):
        values, repeats = np.unique(rows["tokens"], return_counts=True)
        counts.update(dict(zip(values.tolist(), repeats.tolist(), strict=True)))
    return counts


def quantiles(counts: Counter[int]) -> dict[str, int]:
    lengths = sorted(counts)
    cumulative = np.cumsum([counts[length] for length in lengths])
    shares = {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
    return {name: lengths[cumulative.searchsorted(share * cumulative[-1])] for name, share in shares.items()}


def histogram(counts: Counter[int]) -> list[dict[str, int]]:
    return [
        {"up_to": 2**bits, "records": sum(counts[length] for length in group)}
        for bits, group in groupby(sorted(counts), lambda length: max(length - 1, 0).bit_length())
    ]


def cut_by(index: Index, counts: Counter[int], max_length: int) -> dict[str, int]:
    """The records that do not fit one sequence, beside a masked LM's frame, and their tokens beyond it."""
    frame = (
        len(index.tokenizer.prefix + index.tokenizer.suffix) if index.tokenizer and index.kind == TEXT else 0
    )
    room = max(max_length - frame, 0)
    longer = [(length - room, count) for length, count in counts.items() if length > room]
    records, tokens = sum(count for _, count in longer), sum(excess * count for excess, count in longer)
    return {"max_seq_length": max_length, "records": records, "tokens": tokens}


def duplicates(index: Index) -> dict[str, Any]:
    """Records with the size and checksum of an earlier one.

    A large index is sampled by checksum, which keeps or drops all copies of a record together.
    """
    every = -(-index.records // _MOST_CHECKSUMS)
    parts, seen = [], 0
    for rows in _tables(index):
        rows = rows[rows["crc32"] % every == 0]
        parts.append(np.unique(rows["bytes"].astype(np.uint64) << np.uint64(32) | rows["crc32"]))
        seen += len(rows)
    distinct = len(np.unique(np.concatenate(parts)))
    return {"records": round((seen - distinct) * index.records / max(seen, 1)), "exact": every == 1}


def content(index: Index, unknown_id: int | None) -> dict[str, Any]:
    """Shares of the tokens, in all records or, in a large index, in some that are spread evenly over it."""
    has_labels = any(shard.with_labels or shard.with_mlm_labels for shard in index.shards)
    every = max(-(-index.tokens // _MOST_TOKENS), -(-index.records // _MOST_RECORDS))
    numbers = range(0, index.records if has_labels or unknown_id is not None else 0, every)
    tokens = unknown = labelled = 0
    for number in numbers:
        shard, row = index.locate(number)
        record = shard.record(row)
        tokens += len(record["input_ids"])
        unknown += int((record["input_ids"] == unknown_id).sum())
        labelled += next((int((record[name] != IGNORE).sum()) for name in LABEL_FIELDS if name in record), 0)
    return {
        "records_read": len(numbers),
        "unknown_share": None if unknown_id is None else unknown / max(tokens, 1),
        "labelled_share": labelled / max(tokens, 1) if has_labels else None,
    }


def sources(index: Index) -> list[dict[str, Any]]:
    """For a mix: what share of an epoch's tokens each source gives."""
    remaining = iter(index.shards)
    groups = [(list(islice(remaining, source.shards)), source.repeat) for source in index.sources]
    tokens = [sum(shard.tokens for shard in shards) for shards, _ in groups]
    total = sum(count * repeat for count, (_, repeat) in zip(tokens, groups, strict=True))
    return [
        {
            "folder": str(shards[0].path.parent),
            "tokens": count,
            "repeat": str(repeat),
            "share": float(count * repeat / total),
        }
        for count, (shards, repeat) in zip(tokens, groups, strict=True)
    ]
