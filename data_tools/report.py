"""What `inspect` says about an index: counts, a histogram of lengths, and samples."""

import logging
import re
from collections import Counter
from itertools import groupby
from typing import Any

import numpy as np

from data_tools.errors import ShardloopError
from data_tools.index import Index
from data_tools.records import IGNORE, LABEL_FIELDS
from data_tools.tokenizer import fingerprint, load_tokenizer

log = logging.getLogger("shardloop")

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_SAMPLE_TOKENS = 200
_BAR_WIDTH = 40


def summarise(index: Index) -> dict[str, Any]:
    counts: Counter[int] = Counter()
    for shard in index.shards:
        shard.check_files()
        values, repeats = np.unique(shard.rows()["tokens"], return_counts=True)
        counts.update(dict(zip(values.tolist(), repeats.tolist(), strict=True)))
    lengths = sorted(counts)
    cumulative = np.cumsum([counts[length] for length in lengths])
    shares = {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
    return {
        "records": index.records,
        "tokens": index.tokens,
        "shards": len(index.shards),
        "bytes": sum(shard.bytes for shard in index.shards),
        "kind": index.kind,
        "vocab_size": index.tokenizer.size if index.tokenizer else None,
        "lengths": {name: lengths[cumulative.searchsorted(q * index.records)] for name, q in shares.items()},
        "histogram": [
            {"up_to": 2**bits, "records": sum(counts[length] for length in group)}
            for bits, group in groupby(lengths, lambda length: max(length - 1, 0).bit_length())
        ],
    }


def format_summary(summary: dict[str, Any]) -> str:
    vocabulary = f", vocabulary of {summary['vocab_size']:,}" if summary["vocab_size"] else ""
    lines = [
        f"records  {summary['records']:,} ({summary['kind']}{vocabulary})",
        f"tokens   {summary['tokens']:,}",
        f"shards   {summary['shards']:,} ({summary['bytes'] / 1e6:,.1f} MB)",
        "lengths  " + ", ".join(f"{name} {value:,}" for name, value in summary["lengths"].items()),
        "",
    ]
    tallest = max(bucket["records"] for bucket in summary["histogram"])
    for bucket in summary["histogram"]:
        bar = "#" * -(-_BAR_WIDTH * bucket["records"] // tallest)
        lines.append(f"  up to {bucket['up_to']:>9,}  {bucket['records']:>11,}  {bar}")
    return "\n".join(lines)


def samples(
    index: Index, count: int, tokenizer_dir: str | None, trust_remote_code: bool
) -> list[dict[str, str]]:
    """The first records, decoded where the tokenizer can be found, and as ids where not."""
    tokenizer = _find_tokenizer(index, tokenizer_dir, trust_remote_code) if count else None
    found = []
    for number in range(min(count, index.records)):
        shard, row = index.locate(number)
        record = shard.record(row)
        ids = record["input_ids"]
        labels = next((record[name] for name in LABEL_FIELDS if name in record), np.full(len(ids), IGNORE))
        shown = len(ids) if index.chat else _SAMPLE_TOKENS  # a chat's labels come last
        text = render(ids[:shown], labels[:shown], tokenizer)
        more = f" ... ({len(ids):,} tokens)" if len(ids) > shown else ""
        found.append({"place": shard.place(row), "text": text + more})
    return found


def render(ids: np.ndarray, labels: np.ndarray, tokenizer: Any) -> str:
    """One line that is safe for a terminal. Labelled positions show their label, between « and »."""
    parts = []
    for labelled, group in groupby(zip(ids.tolist(), labels.tolist(), strict=True), lambda p: p[1] != IGNORE):
        shown = [label if labelled else id_ for id_, label in group]
        text = tokenizer.decode(shown) if tokenizer else " ".join(map(str, shown))
        parts.append(f"«{text.strip(' ')}»" if labelled else text.strip(" "))
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], " ".join(parts))


def _find_tokenizer(index: Index, tokenizer_dir: str | None, trust_remote_code: bool) -> Any:
    source = tokenizer_dir or index.tokenizer_source
    if not source:
        return None
    try:
        tokenizer = load_tokenizer(source, trust_remote_code)
        if index.tokenizer and fingerprint(tokenizer, index.tokenizer.size) != index.tokenizer.fingerprint:
            raise ShardloopError(f"{source} is not the tokenizer that built {index.path}; pass that one")
    except ShardloopError:
        if tokenizer_dir:
            raise
        log.warning("showing ids, as the tokenizer is no longer at %s; name it with --tokenizer_dir", source)
        return None
    return tokenizer
