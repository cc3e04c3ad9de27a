"""Expands the INPUT arguments (files, folders, globs) into an ordered list of files."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from data_tools.errors import ShardloopError

# What operating systems and archivers leave in people's folders.
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}


def expand_home(path: str | Path) -> Path:
    """Unlike `Path.expanduser`, leaves a name such as "~draft.txt" alone instead of raising."""
    return Path(os.path.expanduser(path))


def find_files(inputs: Iterable[str | Path], leave_out: Iterable[Path] = ()) -> list[Path]:
    """Each file once: arguments in the order given, a folder or glob in sorted order.

    A search passes over hidden files and the folders in `leave_out`; a file that is named is taken.
    """
    seen_folders = {folder.resolve() for folder in leave_out}
    found: dict[Path, Path] = {}
    for argument in inputs:
        path = expand_home(argument)
        matches = [path] if path.exists() else _matches(path)
        if not matches:
            raise ShardloopError(f"{argument}: no such file or folder, and no file matches it as a pattern")
        for match in matches:
            for file in _walk(match, seen_folders) if match.is_dir() else [match]:
                if not file.is_file():
                    raise ShardloopError(f"{file}: a broken link, pipe or device; pass a regular file")
                found.setdefault(file.resolve(), file)
    return list(found.values())


def _matches(pattern: Path) -> list[Path]:
    matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)))
    return [match for match in matches if not _LITTER & {part.lower() for part in match.parts}]


def _walk(folder: Path, seen_folders: set[Path]) -> Iterator[Path]:
    seen_folders.add(folder.resolve())  # links may form a loop
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if name.startswith(".") or name.lower() in _LITTER:
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen_folders:
            yield from _walk(path, seen_folders)
