"""Runs the last layer's feed-forward block on labelled positions only.

After the last attention no position affects another, and the loss of a masked LM reads 15% of them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks

_KNOWN = ("trainer.", "transformers.")  # whose forward hooks make no use of the other positions


class FeedForward:
    def __init__(self, first: nn.Linear, second: nn.Linear, onlookers: list[nn.Module]) -> None:
        self.first, self.second = first, second
        self.onlookers = onlookers  # the modules that would see the difference
        self.as_found = self._outline()

    def is_untouched(self) -> bool:
        """A hooks file may watch or change the model at any step, and then expects every position."""
        hooks = [
            h for m in self.onlookers for h in (*m._forward_pre_hooks.values(), *m._forward_hooks.values())
        ]
        unwatched = all(str(getattr(hook, "__module__", "")).startswith(_KNOWN) for hook in hooks)
        return unwatched and self._outline() == self.as_found

    def _outline(self) -> list[tuple[Any, ...]]:
        return [(vars(module).get("forward"), *module.children()) for module in self.onlookers]


def layers_of(body: nn.Module) -> list[nn.Module]:
    """The members of the list that holds most of the weights."""
    lists = [module for module in body.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda found: sum(p.numel() for p in found.parameters()), default=[]))


def guess_feed_forward(model: Any) -> FeedForward | None:
    """The last layer's last two linear maps, if they lead to a wider space and back. probe.py tries it."""
    layers = layers_of(model.base_model)
    maps = [module for module in layers[-1].modules() if isinstance(module, nn.Linear)] if layers else []
    if len(maps) < 2 or not maps[-2].in_features == maps[-1].out_features < maps[-1].in_features:
        return None
    earlier = {module for layer in layers[:-1] for module in layer.modules()}
    return FeedForward(maps[-2], maps[-1], [m for m in model.base_model.modules() if m not in earlier])


@contextmanager
def only_at(positions: Tensor, block: FeedForward | None) -> Iterator[None]:
    """The block gives zeros elsewhere. So the dropout after it sees its usual shape, and draws as usual."""
    counts = []

    def narrow(module: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:  # (1, tokens, width)
        if _will_be_recomputed():  # in the backward pass, when these hooks are gone
            return None
        counts.append(inputs[0].shape[1])
        return inputs[0].index_select(1, positions)

    def widen(module: nn.Module, inputs: Any, output: Tensor) -> Tensor | None:  # (1, labels, width)
        if not counts:
            return None
        return output.new_zeros(1, counts.pop(), output.shape[2]).index_copy_(1, positions, output)

    with ExitStack() as hooks:
        if block and block.is_untouched():
            hooks.enter_context(block.first.register_forward_pre_hook(narrow))
            hooks.enter_context(block.second.register_forward_hook(widen, prepend=True))
        yield


def _will_be_recomputed() -> bool:
    """Checkpointing works by hooks on the saved tensors, and torch refuses to disable those while in use."""
    try:
        with disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True
