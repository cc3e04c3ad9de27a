"""Writes Python's help topics and docstrings to a file, a paragraph a line: text that needs no download."""

import ast
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings"}


def docstrings() -> Iterator[str]:
    """Parsed from the source, since importing a module may do anything."""
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted(library.rglob("*.py")):
        if _NOT_THE_LIBRARY.isdisjoint(path.relative_to(library).parts):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    yield ast.get_docstring(node) or ""


def is_prose(paragraph: str) -> bool:
    words = paragraph.split()
    return paragraph.isascii() and len(words) >= 5 and sum(map(str.isalpha, words)) > 0.6 * len(words)


def main(path: Path) -> None:
    warnings.simplefilter("ignore")  # about the syntax of old modules
    texts = [*topics.values(), *docstrings()]
    paragraphs = (" ".join(part.split()) for text in texts for part in text.split("\n\n"))
    kept = dict.fromkeys(filter(is_prose, paragraphs))  # each once
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{paragraph}\n" for paragraph in kept), encoding="utf-8")
    print(f"{path}: {len(kept):,} paragraphs")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
