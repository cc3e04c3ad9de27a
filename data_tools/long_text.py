"""Tokenises a very long document in pieces, with the ids that it would get whole.

The tokenizer needs over a hundred bytes of memory for each character that it is given at once.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice

PIECE = 2**18  # characters
_CONTEXT = 2**10
_WORD_END = re.compile(r"(?<=\w)\W")
_ATTEMPTS = 16


def in_pieces(text: str, encode: Callable[[str], list[int]]) -> Iterator[list[int]]:
    """Each piece is encoded after some of the text before it, whose ids are then dropped.

    So a tokenizer that treats the start of a text specially, as SentencePiece does, sees only one start.
    """
    start = known = 0  # of the context, and how many ids that has
    for position in range(PIECE, len(text) - _CONTEXT, PIECE):
        ends = (match.start() for match in _WORD_END.finditer(text, position, position + PIECE // 2))
        for cut in islice(ends, _ATTEMPTS):
            before = encode(text[cut - _CONTEXT : cut])
            # A cut is safe if what follows it changes no token before it.
            if before and encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
                yield encode(text[start:cut])[known:]
                start, known = cut - _CONTEXT, len(before)
                break
    yield encode(text[start:])[known:]
