"""Makes the C library keep the memory that a CPU run frees.

glibc gives every large block back to the system at once. The next step asks for the same again, and the
system then clears it, a page at a time. A GPU has torch's caching allocator for this.
"""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGEST_KEPT = 2**26  # bytes; larger blocks would leave holes of gigabytes


def keep_freed_memory() -> None:
    """Does nothing if the user has tuned the allocator, as with `MALLOC_MMAP_THRESHOLD_`."""
    tuned = any(name.startswith("MALLOC_") and "ARENA" not in name for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        library = ctypes.CDLL(None)
        if library.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT):  # an old glibc refuses
            library.mallopt(_TRIM_THRESHOLD, -1)
