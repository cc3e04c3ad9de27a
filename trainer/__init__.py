"""Trains language models in raw PyTorch. Start reading at pretrain.py, loop.py and ddp.py.

The three names below are the Python interface; the modules are free to change.
"""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.data.stream import JsonlShardDataset, StreamConfig, collate_dynamic_padding

__all__ = ["JsonlShardDataset", "StreamConfig", "collate_dynamic_padding"]

# Noted before torch takes seconds to load, so that failure.py also sees a launcher that died meanwhile.
_PARENT_PID = os.getppid()


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    from trainer.data import stream

    return getattr(stream, name)
