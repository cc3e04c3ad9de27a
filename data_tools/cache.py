"""Turns whatever the trainer is given, shards or raw files, into an index, by way of the cache."""

import glob
import json
import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from data_tools.build import BuildOptions, Built, build, recipe
from data_tools.encoders import make_encoder
from data_tools.errors import ShardloopError
from data_tools.index import Index, is_index, load_index
from data_tools.inputs import expand_home
from data_tools.lines import read_lines
from data_tools.readers import Corpus
from data_tools.scan import find_shards, index_shards, seems_jsonl
from data_tools.storage import file_checksum, json_checksum, locked, read_json, stamp, write_json
from data_tools.strays import find_corpus_files
from data_tools.tokenizer import load_tokenizer

log = logging.getLogger("shardloop")

_UNUSABLE = re.compile("[\0\ud800-\udfff]")  # JSON can hold these, and a path cannot


def open_index(source: str | Path, cache_dir: Path) -> Index:
    """`source` is an index or its folder, a list of shards (text or JSON), a shard, a folder or a glob."""
    path = expand_home(source)
    if (path / "index.json").is_file():
        path = path / "index.json"
    if path.is_file() and not seems_jsonl(path):
        entries = _read_list(path)
        index = load_index(path) if entries is None else _cached(find_shards(entries), cache_dir)
    else:
        index = _cached(find_shards([path]), cache_dir)
    for shard in index.shards:
        shard.check_files()
    return index


def build_cached(
    inputs: Sequence[str],
    tokenizer_dir: str,
    options: BuildOptions,
    cache_dir: Path,
    trust_remote_code: bool = False,
    leave_out: Sequence[Path] = (),
    *,
    check_kind: Callable[[str], None] = lambda kind: None,
) -> Index:
    """Raw files as built shards. Every rank calls this: the first builds, and the others wait for it.

    `check_kind` is told the corpus's kind of record before any work is spent on it, and may raise.
    """
    corpus = Corpus(find_corpus_files(inputs, cache_dir, leave_out), options)
    check_kind(corpus.kind)
    tokenizer = load_tokenizer(tokenizer_dir, trust_remote_code)
    _, chat = make_encoder(corpus.kind, tokenizer, options)
    settings = [recipe(corpus, tokenizer, options, chat), options.on_bad]
    with locked(cache_dir / ".build-lock"):
        contents = list(zip(_checksums(corpus.files, cache_dir), corpus.forms.values(), strict=True))
        folder = cache_dir / f"built-{json_checksum([contents, settings])[:16]}"
        if not (built := _built_before(folder)):
            for side in (folder, folder / "valid"):
                (side / "index.json").unlink(missing_ok=True)
            built = build(corpus, tokenizer, tokenizer_dir, folder, options)
            write_json(folder / "counts.json", built.counts)
    for line in built.summary():
        log.info("%s", line)
    return load_index(folder)


def _built_before(folder: Path) -> Built | None:
    with suppress(ShardloopError):  # a cache that was partly deleted is made again
        train = load_index(folder)
        valid = load_index(folder / "valid") if train.has_valid_split else None
        for shard in train.shards + (valid.shards if valid else ()):
            shard.check_files()
        return Built(folder, train, valid, Counter(read_json(folder / "counts.json")))
    return None


def _checksums(files: list[Path], cache_dir: Path) -> list[str]:
    """Of their content. Remembered until a file is written to, or every rank would read them all."""
    memo = cache_dir / f"checksums-{json_checksum(list(map(stamp, files)))[:16]}.json"
    with suppress(ShardloopError):
        return read_json(memo)
    checksums = list(map(file_checksum, files))
    write_json(memo, checksums)
    return checksums


def _read_list(path: Path) -> list[Path] | None:
    """The shards that a list names, or None if the file is an index already."""
    entries: Iterable[tuple[str, object]]
    first = next((line for _, line in _filled_lines(path)), "")
    if first and (path.suffix.lower() == ".json" or first.startswith(("{", "["))):
        document = read_json(path)
        if is_index(document):
            return None
        items = document.get("shards", document.get("files")) if isinstance(document, dict) else document
        if not isinstance(items, list):
            raise ShardloopError(f'{path}: neither an index nor a list of shards (["a.jsonl", "b.jsonl"])')
        entries = ((str(path), item.get("path", item) if isinstance(item, dict) else item) for item in items)
    else:  # lazily, so that gigabytes of raw text are refused at their first line
        lines = ((number, line) for number, line in _filled_lines(path) if not line.startswith("#"))
        entries = ((f"{path}:{number}", line.strip('"')) for number, line in lines)
    found = [_find_listed(entry, path.parent, place) for place, entry in entries]
    if not found:
        raise ShardloopError(f"{path} lists no shards; the corpus is empty")
    if len(set(found)) < len(found):
        log.warning("%s names a shard more than once; each is still read once an epoch", path)
    return found


def _filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    return ((number, line.strip()) for number, line in read_lines(path) if line.strip())


def _find_listed(entry: object, beside: Path, place: str) -> Path:
    if isinstance(entry, str) and 0 < len(entry) < 1024 and not _UNUSABLE.search(entry):
        for spelling, folder in product(_spellings(entry), (beside, Path())):
            if os.path.exists(literal := folder / expand_home(spelling)):
                return literal
            pattern = Path(glob.escape(str(folder))) / expand_home(spelling)
            if glob.glob(str(pattern), recursive=True):
                return pattern
    raise ShardloopError(
        f"{place}: the shard {json.dumps(entry, ensure_ascii=False)[:200]} is missing (looked beside "
        "the list and in the working folder); if this file is raw text, "
        "run `python -m data_tools build` on it first"
    )


def _spellings(entry: str) -> list[str]:
    """The entry, and then what it means if Windows wrote its slashes or macOS its accents."""
    portable = entry.replace("\\", "/")
    spellings = [entry, unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable)]
    # File names are bytes, and a list's are UTF-8 in any locale.
    return [os.fsdecode(spelling.encode()) for spelling in dict.fromkeys(spellings)]


def _cached(files: list[Path], cache_dir: Path) -> Index:
    key = json_checksum(list(map(stamp, files)))
    output = cache_dir / f"index-{key[:16]}.json"
    # The first rank here does the work. The others wait on the lock, where no collective can time out.
    with locked(cache_dir / ".index-lock"):
        with suppress(ShardloopError):  # a cache that was moved or partly deleted is made again
            index = load_index(output)
            if [shard.path.resolve() for shard in index.shards] == [file.resolve() for file in files]:
                for shard in index.shards:
                    shard.check_files()
                return index
        output.unlink(missing_ok=True)
        return index_shards(files, output)
