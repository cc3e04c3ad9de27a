"""A build in progress: deals encoded rows to the two sides of the split, and counts what it met."""

import json
from collections import Counter
from pathlib import Path

from data_tools.encoders import Encoded
from data_tools.errors import ShardloopError
from data_tools.index import SKIPPED_FILE
from data_tools.options import BuildOptions
from data_tools.readers import Corpus, Row
from data_tools.rows import Bad
from data_tools.split import Split
from data_tools.writer import ShardWriter

SKIPPED = "bad rows"


class Draft:
    def __init__(
        self,
        folder: Path,
        corpus: Corpus,
        options: BuildOptions,
        split: Split,
        shard_size: int,
        glue: list[int],
    ) -> None:
        self.folder, self.corpus, self.options, self.split = folder, corpus, options, split
        self.train, self.valid = (
            ShardWriter(folder / side, shard_size, options.min_tokens, glue) for side in ("train", "valid")
        )
        self.counts: Counter[str] = Counter()
        self.records = 0
        self.is_full = False  # --max_records is reached

    def add(self, row: Row, result: Encoded | Bad) -> None:
        if isinstance(result, Bad):
            return self._skip(row, result.cause)
        lines, key, counts = result
        if lines and self.split.by_tail:
            head, tail = self.split.cut(lines[0])
            self.valid.add(tail)
            lines, side = [head], self.train
        else:
            side = self.valid if lines and self.split.holds_out(key) else self.train
        limit = self.options.max_records
        for line in lines:
            if not side.waiting:  # else it joins a record that is counted
                if self.records == limit:
                    break
                self.records += 1
            side.add(line)
        self.is_full = self.records == limit and not side.waiting
        for name, count in counts.items():
            self.counts[name] += count

    def _skip(self, row: Row, cause: str) -> None:
        file, number, line, _ = row
        if self.options.on_bad == "error":
            raise ShardloopError(f"{self.corpus.place(file, number, line)}: {cause}")
        self.counts[SKIPPED] += 1
        entry = {"file": str(self.corpus.files[file]), "line": line, "record": number + 1, "cause": cause}
        with (self.folder / SKIPPED_FILE).open("a") as skipped:
            print(json.dumps(entry), file=skipped)

    def finish(self) -> None:
        self.train.finish()
        self.valid.finish()
