"""Turns whatever `--shards_index` names into an index, making one in the cache where there is none."""

import glob
import json
from pathlib import Path

from data_tools.errors import ShardloopError
from data_tools.index import Index, is_index, load_index
from data_tools.lines import read_lines
from data_tools.scan import find_shards, index_shards, seems_jsonl
from data_tools.storage import json_checksum, locked, read_json


def open_index(source: str | Path, cache_dir: Path) -> Index:
    """`source` is an index or its folder, a list of shards (text or JSON), a shard, a folder or a glob."""
    path = Path(source).expanduser()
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


def _read_list(path: Path) -> list[Path] | None:
    """The shards that a list names, or None if the file is an index already."""
    lines = [(number, line.strip()) for number, line in read_lines(path) if line.strip()]
    if path.suffix.lower() == ".json" or (lines and lines[0][1].startswith(("{", "["))):
        document = read_json(path)
        if is_index(document):
            return None
        items = document.get("shards", document.get("files")) if isinstance(document, dict) else document
        if not isinstance(items, list):
            raise ShardloopError(f'{path}: neither an index nor a list of shards (["a.jsonl", "b.jsonl"])')
        entries = [(str(path), item.get("path") if isinstance(item, dict) else item) for item in items]
    else:
        entries = [
            (f"{path}:{number}", line.strip('"')) for number, line in lines if not line.startswith("#")
        ]
    if not entries:
        raise ShardloopError(f"{path} lists no shards; the corpus is empty")
    return [_find_listed(entry, path.parent, place) for place, entry in entries]


def _find_listed(entry: object, beside: Path, place: str) -> Path:
    if isinstance(entry, str) and 0 < len(entry) < 1024:
        for candidate in (beside / Path(entry).expanduser(), Path(entry)):
            if glob.glob(glob.escape(str(candidate))) or glob.glob(str(candidate), recursive=True):
                return candidate
    raise ShardloopError(
        f"{place}: the shard {json.dumps(entry, ensure_ascii=False)[:200]} is missing (looked beside the list "
        "and in the working folder); if this file is raw text, run `python -m data_tools build` on it first"
    )


def _cached(files: list[Path], cache_dir: Path) -> Index:
    # No program can write to a file and keep its change time, so this key follows the content
    # without reading terabytes at every start.
    stats = [(file.resolve(), file.stat()) for file in files]
    key = json_checksum([(str(path), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats])
    output = cache_dir / f"index-{key[:16]}.json"
    # The first rank here does the work. The others wait on the lock, where no collective can time out.
    with locked(cache_dir / ".index-lock"):
        return load_index(output) if output.exists() else index_shards(files, output)
