"""Runs the last layer's feed-forward block on labelled positions only.

After the last attention no position affects another, and the loss of a masked LM reads 15% of them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class FeedForward:
    layer: nn.Module
    first: nn.Linear
    second: nn.Linear


def layers_of(body: nn.Module) -> list[nn.Module]:
    """The members of the list that holds most of the weights."""
    lists = [module for module in body.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda found: sum(p.numel() for p in found.parameters()), default=[]))


def guess_feed_forward(model: Any) -> FeedForward | None:
    """The last layer's last two linear maps. probe.py finds out whether the guess holds."""
    layers = layers_of(model.base_model)
    maps = [module for module in layers[-1].modules() if isinstance(module, nn.Linear)] if layers else []
    return FeedForward(layers[-1], *maps[-2:]) if len(maps) >= 2 else None


@contextmanager
def only_at(positions: Tensor, block: FeedForward | None) -> Iterator[None]:
    """The block gives zeros elsewhere. So the dropout after it sees its usual shape, and draws as usual."""
    counts = []

    def narrow(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:  # (1, tokens, width)
        counts.append(inputs[0].shape[1])
        return inputs[0].index_select(1, positions)

    def widen(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:  # (1, labels, width)
        return output.new_zeros(1, counts.pop(), output.shape[2]).index_copy_(1, positions, output)

    with ExitStack() as hooks:
        # A layer that is recomputed would run its second time without the hooks.
        if block and not getattr(block.layer, "gradient_checkpointing", False):
            hooks.enter_context(block.first.register_forward_pre_hook(narrow))
            hooks.enter_context(block.second.register_forward_hook(widen, prepend=True))
        yield
