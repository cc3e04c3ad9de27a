"""Linear layers in fp32 on an AMD CPU with AVX-512.

torch multiplies with MKL, which uses the wide instructions only on Intel's chips. It also ships oneDNN,
which uses them on any. The result is the same, up to the order of float additions.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SMALLEST = 256  # rows, and features: below it, making a kernel for each new shape costs more than it saves


def suits_this_cpu() -> bool:
    listing = Path("/proc/cpuinfo")
    is_amd = listing.exists() and "AuthenticAMD" in listing.read_text()
    return (
        is_amd
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


def use_onednn(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and min(module.weight.shape) >= _SMALLEST:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    rows = input.flatten(0, -2) if input.ndim > 1 else input[None]
    if len(rows) < _SMALLEST or input.dtype != torch.float32 or not input.is_cpu:
        return F.linear(input, layer.weight, layer.bias)
    return _Linear.apply(rows, layer.weight, layer.bias).view(*input.shape[:-1], -1)


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:  # left @ right.T + bias
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = rows.contiguous()
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        return _product(rows, weight, bias)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (rows, weight), upstream = context.saved_tensors, upstream.contiguous()
        for_rows, for_weight, for_bias = context.needs_input_grad
        return (
            _product(upstream, weight.T) if for_rows else None,
            _weight_gradient(upstream, rows) if for_weight else None,
            upstream.sum(0) if for_bias else None,
        )


def _weight_gradient(upstream: Tensor, rows: Tensor) -> Tensor:
    """oneDNN copies a transposed left side, so the narrower of the two goes there."""
    if upstream.shape[1] <= rows.shape[1]:
        return _product(upstream.T, rows.T)
    return _product(rows.T, upstream.T).T.contiguous()
