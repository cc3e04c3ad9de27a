"""Cuts a corpus into parts for separate jobs to build, and checks that all of them come back to `mix`."""

from bisect import bisect_right
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path

from data_tools.errors import ShardloopError
from data_tools.index import PART_FILE
from data_tools.readers import Corpus, Position
from data_tools.storage import read_json, write_json


@dataclass(frozen=True)
class Part:
    part: int  # from 0
    parts: int
    build: str = ""  # a checksum of what the parts of one build have in common
    has_index: bool = True  # a part may get no record

    def __str__(self) -> str:
        return f"{self.part}/{self.parts}"

    def span(self, corpus: Corpus) -> tuple[Position, Position]:
        """Its first row and the next part's. Parts have equal shares of the stored bytes, in order."""
        return _boundary(corpus, self.part, self.parts), _boundary(corpus, self.part + 1, self.parts)

    def save(self, folder: Path) -> None:
        write_json(folder / PART_FILE, asdict(self))


def _boundary(corpus: Corpus, part: int, parts: int) -> Position:
    starts = [0, *accumulate(file.stat().st_size for file in corpus.files)]
    byte = starts[-1] * part // parts
    file = bisect_right(starts, byte) - 1
    if byte == starts[file]:
        return file, 0
    # No format but the plainest can be entered at a byte, so the file's rows are counted and shared out.
    return file, corpus.count_rows(file) * (byte - starts[file]) // (starts[file + 1] - starts[file])


def part_in(folder: Path) -> Part | None:
    if not (folder / PART_FILE).exists():
        return None
    try:
        return Part(**read_json(folder / PART_FILE))
    except TypeError:
        return None


def check_complete(found: list[Part]) -> None:
    """A job of an array that failed must not become a hole in the corpus unnoticed."""
    for build, parts in dict.fromkeys((part.build, part.parts) for part in found):
        present = {part.part for part in found if (part.build, part.parts) == (build, parts)}
        if missing := [str(number) for number in range(parts) if number not in present]:
            raise ShardloopError(
                f"of {parts} parts, {len(missing)} are missing or were built from other files or flags "
                f"({', '.join(missing[:20])}); build them, or pass --allow_missing_parts"
            )
