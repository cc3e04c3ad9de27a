"""Opens a user's file as numbered lines of text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from data_tools.errors import ShardloopError

# Files are told by their first bytes, since names mislead.
_COMPRESSED: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_NOT_TEXT = {
    rb"\x28\xb5\x2f\xfd": "a zstd file; decompress it first",
    rb"PAR1\x15": "a Parquet file; export it as JSONL",
    rb"ARROW1\x00": "an Arrow file; export it as JSONL",
    rb"PK\x03\x04": "a zip archive or an office document; unpack it, or save it as text",
    rb"(?s).{257}ustar": "a tar archive; unpack it first",
    rb"%PDF-": "a PDF; extract its text first",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
}
_BYTE_ORDER_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNDECODED = re.compile("[\udc80-\udcff]")  # what `surrogateescape` leaves for a bad byte


def decompressor(head: bytes) -> Callable[..., Any] | None:
    return next((opener for magic, opener in _COMPRESSED.items() if re.match(magic, head)), None)


def read_lines(
    path: Path, encoding: str = "utf-8", on_progress: Callable[[int], object] = lambda position: None
) -> Iterator[tuple[int, str]]:
    """Yield (line number, line). Any line end arrives as "\\n"; a byte-order mark overrules `encoding`.

    `on_progress` hears now and then how many bytes of the stored file have been read.
    """
    number = 0
    with path.open("rb") as stored:
        try:
            opener = decompressor(stored.peek(16))
            if path.suffix.lower() in (".gz", ".bz2", ".xz") and len(stored.peek(16)) < 2:
                raise EOFError("it ends before its header does")
            stream = opener(stored) if opener else stored
            head = stream.read(512)
            stream.seek(0)
            for magic, what in _NOT_TEXT.items():
                if re.match(magic, head):
                    raise ShardloopError(f"{path}: this is {what}")
            encoding = next((e for mark, e in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), encoding)
            text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
            for number, line in enumerate(text, 1):
                if "\0" in line:
                    raise ShardloopError(
                        f"{path}:{number}: holds a NUL byte; remove it, or leave the file out if it is "
                        "binary, or pass --encoding utf-16-le if it is UTF-16 without a byte-order mark"
                    )
                if not line.isascii() and _UNDECODED.search(line):
                    raise _not_decodable(path, number, encoding)
                if number % 64 == 0:
                    on_progress(stored.tell())
                yield number, line.removeprefix("\ufeff") if number == 1 else line
        except UnicodeError as error:
            raise _not_decodable(path, number + 1, encoding) from error
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ShardloopError(
                f"{path}: cut short or damaged after line {number} ({error}); fetch or copy it again"
            ) from error


def _not_decodable(path: Path, number: int, encoding: str) -> ShardloopError:
    return ShardloopError(
        f"{path}:{number}: not {encoding} text; if it is text, name its encoding "
        "(such as --encoding cp1252 or gb18030) or save it as UTF-8, and if not, leave it out"
    )
