"""Opens a user's file as bytes, whatever its compression, and names what arrives in place of data."""

import bz2
import gzip
import lzma
import re
from collections.abc import Callable
from typing import Any

# Files are told by their first bytes, since names mislead.
_COMPRESSED: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
NOT_TEXT = {
    rb"\x28\xb5\x2f\xfd": "a zstd file; decompress it first",
    rb"PAR1\x15": "a Parquet file; export it as JSONL",
    rb"ARROW1\x00": "an Arrow file; export it as JSONL",
    rb"PK\x03\x04": "a zip archive or an office document; unpack it, or save it as text",
    rb"(?s).{257}ustar": "a tar archive; unpack it first",
    rb"%PDF-": "a PDF; extract its text first",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
}


def decompressor(head: bytes) -> Callable[..., Any] | None:
    return next((opener for magic, opener in _COMPRESSED.items() if re.match(magic, head)), None)
