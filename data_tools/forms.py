"""Tells the format of a file from its content, with its name as a hint, and opens it as rows."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from data_tools.errors import ShardloopError
from data_tools.json_rows import json_rows, jsonl_rows
from data_tools.lines import TextFile, open_text
from data_tools.options import ReadOptions
from data_tools.rows import Rows
from data_tools.text_rows import is_hard_wrapped, joined_rows, line_rows

DESCRIPTIONS = {
    "empty": "empty",
    "jsonl": "JSONL",
    "json": "JSON",
    "line": "text, a document a line",
    "paragraph": "text, a document a paragraph",
    "file": "text, a document a file",
}
_READERS: dict[str, Callable[[TextFile], Rows]] = {
    "empty": line_rows,
    "jsonl": jsonl_rows,
    "json": json_rows,
    "line": line_rows,
    "paragraph": partial(joined_rows, paragraphs=True),
    "file": partial(joined_rows, paragraphs=False),
}
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 2000, 2**20


def read_rows(path: Path, form: str, options: ReadOptions, on_progress: Callable[[int], object]) -> Rows:
    """`on_progress` hears now and then how many bytes of the stored file have been read."""
    with open_text(path, options.encoding) as file:
        for count, row in enumerate(_READERS[form](file)):
            if count % 64 == 63:
                on_progress(file.stored.tell())
            yield row


def detect_form(path: Path, options: ReadOptions) -> str:
    sample = _sample(path, options.encoding)
    if not sample:
        return "empty"
    filled = [line for line in sample if line]
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    named_json = suffixes & {".jsonl", ".ndjson", ".json"}
    opening = " ".join(line[:4096] for line in filled[:3])
    if named_json and opening.startswith("["):
        return "json"
    if options.documents == "auto" and re.match(r'\[\s*(\{\s*"|"[^"]*"\s*,)', opening):
        return "json"
    # By several lines, or JSONL whose first row is damaged would be tokenised as prose, braces and all.
    objects = [_is_json_object(line) for line in filled[:10]]
    if named_json or (any(objects) and 2 * sum(objects) >= len(objects)):
        return "jsonl"
    if options.documents != "auto":
        return options.documents
    if suffixes & {".csv", ".tsv"}:
        raise ShardloopError(
            f"{path}: a table; export its text column as JSONL, or pass --documents line to take whole rows"
        )
    return "paragraph" if is_hard_wrapped(sample) else "line"


def _sample(path: Path, encoding: str) -> list[str]:
    """The first lines, stripped. The last may be cut, since a line may be a whole array or book."""
    sample: list[str] = []
    size = 0
    with open_text(path, encoding) as file:
        while len(sample) < _SAMPLE_LINES and size <= _SAMPLE_CHARACTERS:
            if not (line := file.text.readline(_SAMPLE_CHARACTERS + 1)):
                break
            file.number += 1
            sample.append(line.lstrip("\ufeff").strip())
            size += len(line)
    return sample


def _is_json_object(line: str) -> bool:
    if len(line) > _SAMPLE_CHARACTERS // 2:
        return bool(re.match(r'\{\s*"[^"]*"\s*:', line))
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False
