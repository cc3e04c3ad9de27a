"""What `inspect` says about an index: survey.py's figures as text, and decoded samples."""

import logging
from itertools import groupby
from typing import Any

import numpy as np

from data_tools import survey
from data_tools.errors import ShardloopError, printable
from data_tools.index import Index
from data_tools.records import IGNORE, LABEL_FIELDS
from data_tools.tokenizer import fingerprint, load_tokenizer

log = logging.getLogger("shardloop")

_SAMPLE_TOKENS = 200
_BAR_WIDTH = 40
_USUAL_LENGTH = 512


def summarise(
    index: Index, max_length: int | None, tokenizer_dir: str | None, trust_remote_code: bool
) -> dict[str, Any]:
    for shard in index.shards:
        shard.check_files()
    unknown_id = index.tokenizer.special_ids.get("unk") if index.tokenizer else None
    if tokenizer_dir and not index.tokenizer:
        unknown_id = load_tokenizer(tokenizer_dir, trust_remote_code).unk_token_id
    counts = survey.count_lengths(index)
    max_length = max_length or (index.chat.max_length if index.chat else _USUAL_LENGTH)
    return {
        "records": index.records,
        "tokens": index.tokens,
        "shards": len(index.shards),
        "bytes": sum(shard.bytes for shard in index.shards),
        "kind": index.kind,
        "vocab_size": index.tokenizer.size if index.tokenizer else None,
        "chat_format": index.chat.format if index.chat else None,
        "lengths": survey.quantiles(counts),
        "histogram": survey.histogram(counts),
        "cut": survey.cut_by(index, counts, max_length),
        "duplicates": survey.duplicates(index),
        "content": survey.content(index, unknown_id),
        "sources": survey.sources(index),
    }


def format_summary(summary: dict[str, Any]) -> str:
    records, cut, duplicates, content = (
        summary[name] for name in ("records", "cut", "duplicates", "content")
    )
    vocabulary = f", vocabulary of {summary['vocab_size']:,}" if summary["vocab_size"] else ""
    layout = f", format {summary['chat_format']}" if summary["chat_format"] else ""
    about = "" if duplicates["exact"] else "about "
    sampled = (
        "" if content["records_read"] == records else f" (in {content['records_read']:,} of the records)"
    )
    lines = [
        f"records  {records:,} ({summary['kind']}{layout}{vocabulary})",
        f"tokens   {summary['tokens']:,}",
        f"shards   {summary['shards']:,} ({summary['bytes'] / 1e6:,.1f} MB)",
        "lengths  " + ", ".join(f"{name} {value:,}" for name, value in summary["lengths"].items()),
        f"cut      at length {cut['max_seq_length']:,}: {cut['records']:,} records"
        f" ({cut['records'] / records:.1%}) are longer, by {cut['tokens']:,} tokens"
        f" ({cut['tokens'] / summary['tokens']:.1%})",
        f"repeats  {about}{duplicates['records']:,} records ({duplicates['records'] / records:.1%})"
        " are duplicates of another",
    ]
    for name, label in (("unknown_share", "unknown "), ("labelled_share", "labelled")):
        if content[name] is not None:
            lines.append(f"{label} {content[name]:.2%} of the tokens{sampled}")
    for source in summary["sources"]:
        lines.append(
            f"source   {source['folder']}: {source['tokens']:,} tokens x {source['repeat']}"
            f" = {source['share']:.1%} of an epoch"
        )
    lines.append("")
    tallest = max(bucket["records"] for bucket in summary["histogram"])
    for bucket in summary["histogram"]:
        bar = "#" * -(-_BAR_WIDTH * bucket["records"] // tallest)
        lines.append(f"  up to {bucket['up_to']:>9,}  {bucket['records']:>11,}  {bar}")
    return "\n".join(map(printable, lines))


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
    return printable(" ".join(parts))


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
