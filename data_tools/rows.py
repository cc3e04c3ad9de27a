"""What the reader of every file format yields: rows, each with the line on which it starts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Bad:
    """Stands in for a row that cannot be used, so that `--on_bad skip` can go on after it."""

    cause: str  # what is wrong, and how to mend it


Value = str | dict[str, Any] | Bad  # a document, or a record's fields
Rows = Iterator[tuple[int, Value]]
