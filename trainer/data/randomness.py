"""Random numbers that are addressed by a key, and not consumed from a generator.

The same key gives the same numbers in any process and at any time, so there is no state to save,
and nothing can disturb it. They come from a standard hash, which no library upgrade will change.
"""

import hashlib

import numpy as np

Key = tuple[str | int, ...]


def _words(key: Key, count: int) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128("/".join(map(str, key)).encode()).digest(8 * count), "<u8")


def uniform(key: Key, count: int) -> np.ndarray:
    """In [0, 1)."""
    return (_words(key, count) >> 11) * 2.0**-53


def permutation(key: Key, count: int) -> np.ndarray:
    return _words(key, count).argsort(kind="stable")


def seed_for(key: Key) -> int:
    return int(_words(key, 1)[0]) >> 1
