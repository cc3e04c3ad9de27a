"""Reads raw corpora, plain text or JSONL, as a stream of documents for the tokenizer."""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice, pairwise
from pathlib import Path

from data_tools.errors import ShardloopError
from data_tools.lines import read_lines
from data_tools.progress import byte_bar
from data_tools.records import field_names, parse_object

log = logging.getLogger("shardloop")

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 2000, 2**20
_WRAP_WIDTH = 120  # nobody wraps text wider than this
_SENTENCE_END = re.compile(r"""[.!?。！？…]["'”’»」)\]]*$""")
_SURROGATE = re.compile("[\ud800-\udfff]")
_DESCRIPTIONS = {
    "empty": "empty",
    "jsonl": "JSONL",
    "line": "text, a document a line",
    "paragraph": "text, a document a paragraph",
    "file": "text, a document a file",
}


@dataclass(frozen=True)
class ReadOptions:
    documents: str = "auto"
    text_field: str = "text"
    encoding: str = "utf-8"


class Corpus:
    """The documents of some files, in order. Can be read any number of times."""

    def __init__(self, files: list[Path], options: ReadOptions) -> None:
        self.options = options
        self.forms = {file: _detect_form(file, options) for file in files}
        for form, count in Counter(self.forms.values()).items():
            first = next(file for file in files if self.forms[file] == form)
            others = f" and {count - 1} more" if count > 1 else ""
            log.info("%s%s: read as %s", first, others, _DESCRIPTIONS[form])

    def __str__(self) -> str:
        first, *others = self.forms
        return f"{first} and {len(others)} more" if others else str(first)

    def documents(self, activity: str | None) -> Iterator[str]:
        """`activity` labels a progress bar, which a terminal gets unless that is None."""
        sizes = {file: file.stat().st_size for file in self.forms}
        with byte_bar(activity, sum(sizes.values())) as bar:
            done = 0

            def show(position: int) -> None:
                bar.update(done + position - bar.n)

            for file, form in self.forms.items():
                lines = _lines(file, self.options.encoding, show)
                if form == "jsonl":
                    yield from _json_documents(file, lines, self.options.text_field)
                else:
                    yield from _text_documents((line for _, line in lines), form)
                show(sizes[file])
                done += sizes[file]


def _lines(path: Path, encoding: str, on_progress: Callable[[int], object]) -> Iterator[tuple[int, str]]:
    for number, line in read_lines(path, encoding, on_progress):
        yield number, line.removeprefix("\ufeff")  # joined files have byte-order marks in the middle


def _sample(path: Path, encoding: str) -> list[str]:
    sample, size = [], 0
    for _, line in islice(_lines(path, encoding, lambda position: None), _SAMPLE_LINES):
        sample.append(line.strip())
        size += len(line)
        if size > _SAMPLE_CHARACTERS:  # a line may be a whole book
            break
    return sample


def _detect_form(path: Path, options: ReadOptions) -> str:
    sample = _sample(path, options.encoding)
    if not sample:
        return "empty"
    filled = [line for line in sample if line]
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    named_json = suffixes & {".jsonl", ".ndjson", ".json"}
    if re.match(r'\[\s*(\{\s*"|"[^"]*"\s*,)', " ".join(filled[:3])) and (
        named_json or options.documents == "auto"
    ):
        raise ShardloopError(f"{path}: a JSON array; write it as JSONL, one object a line (`jq -c '.[]'`)")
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
    return "paragraph" if _is_hard_wrapped(sample) else "line"


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _is_hard_wrapped(lines: list[str]) -> bool:
    """Short lines that break off in mid-sentence, in groups that blank lines set apart."""
    continued = [line for line, following in pairwise(lines) if line and following]
    groups = sum(filled for filled, _ in groupby(lines, bool))
    if not continued or groups < 2 or len(continued) > 50 * groups:
        return False
    too_long = sum(len(line) > _WRAP_WIDTH for line in continued)
    finished = sum(bool(_SENTENCE_END.search(line)) for line in continued)
    return too_long <= 0.05 * len(continued) and finished <= 0.5 * len(continued)


def _text_documents(lines: Iterable[str], form: str) -> Iterator[str]:
    if form == "file":
        yield "".join(lines)
    elif form == "line":
        yield from (line.removesuffix("\n") for line in lines if line.strip())
    else:
        for filled, paragraph in groupby(lines, lambda line: bool(line.strip())):
            if filled:
                yield "".join(paragraph).removesuffix("\n")


def _json_documents(path: Path, lines: Iterable[tuple[int, str]], field: str) -> Iterator[str]:
    filled = ((number, line) for number, line in lines if line.strip())
    for earlier, (number, line) in enumerate(filled):
        try:
            yield _text_of(parse_object(line), field, is_first=not earlier)
        except ValueError as error:
            raise ShardloopError(f"{path}:{number}: {error}") from error


def _text_of(record: dict[str, object], field: str, is_first: bool) -> str:
    if field not in record:
        texts = {name: len(value) for name, value in record.items() if isinstance(value, str)}
        if not is_first:
            advice = "earlier records have it, so mend or remove the line"
        elif "input_ids" in record:
            advice = "these are tokens already: use `python -m data_tools index`"
        elif texts:
            advice = f"pass --text_field {max(texts, key=texts.__getitem__)}"
        else:
            advice = "each record needs its text in a top-level string"
        raise ValueError(f'no "{field}" field (found: {field_names(record)}); {advice}')
    text = record[field]
    if not isinstance(text, str):
        raise ValueError(f'"{field}" is {json.dumps(text)[:40]}, not a string; mend or remove the line')
    if not text.isascii() and _SURROGATE.search(text):
        raise ValueError(f'"{field}" holds half of a surrogate pair (a cut emoji?); mend or remove the line')
    return text
