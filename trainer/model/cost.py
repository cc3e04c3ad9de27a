"""Counts the arithmetic that a step's result needs, for the log's `tflops` and `mfu`.

Only matrix products count. Padding, unlabelled logits, what last_layer.py can leave out, scores that a causal
mask or a window hides, and anything that is computed twice do not.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer.data.batch import Batch
from trainer.model.last_layer import guess_feed_forward, layers_of
from trainer.model.tuning import unwrapped

# Dense half-precision TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_WITHOUT_PAIRS = ("linear_attention", "mamba", "conv", "mlp", "moe")  # kinds of layer


@dataclass(frozen=True)
class Cost:
    """In floating-point operations, forwards and backwards."""

    per_token: float
    per_label: float
    per_pair: float  # of two tokens that see each other, in one layer
    windows: Counter[int | None]  # how many layers let positions i and j meet only if |i - j| < window

    def of(self, batch: Batch) -> float:
        if not batch.token_count:  # a filler
            return 0.0
        pairs = sum(
            layers * _pairs(length, window or length)
            for window, layers in self.windows.items()
            for length in batch.lengths
        )
        return self.per_token * batch.token_count + self.per_label * batch.label_count + self.per_pair * pairs


def _pairs(length: int, window: int) -> int:
    beyond = max(length - window, 0)
    return length**2 - beyond * (beyond + 1)


def measure_cost(model: Any, causal: bool) -> Cost:
    model = unwrapped(model)
    config, in_body = model.config.get_text_config(), set(model.base_model.modules())
    groups = getattr(config, "num_hidden_groups", None)  # ALBERT passes through a layer several times
    passes = config.num_hidden_layers / groups if groups else 1
    in_layers = {module for layer in layers_of(model.base_model) for module in layer.modules()}
    if block := not causal and passes == 1 and guess_feed_forward(model):
        in_body -= {block.first, block.second}  # needed at the labels, wherever it is run
    body_learns = any(p.requires_grad for p in model.base_model.parameters())
    per_token = per_label = 0.0
    for name, module in model.named_modules():
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            if weight.ndim < 2:
                continue
            # A multiplication and an addition a weight: for the output, and for each gradient that is needed.
            cost = 2.0 * weight.numel() * (1 + body_learns + weight.requires_grad)
            if weight.ndim == 3 and "expert" in name:
                cost *= getattr(config, "num_experts_per_tok", len(weight)) / len(weight)
            if module in in_body:
                per_token += cost * (passes if module in in_layers else 1)
            else:
                per_label += cost

    heads = getattr(config, "num_attention_heads", 0)
    width = heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    products = 6 if body_learns else 2  # scores and values, and the gradients of their four inputs
    return Cost(per_token, per_label, 2 * products * width * (0.5 if causal else 1), _windows(config, causal))


def _windows(config: Any, causal: bool) -> Counter[int | None]:
    window = getattr(config, "sliding_window", None)
    if window and not causal:  # an encoder's config gives the reach to either side
        window += 1
    kinds = getattr(config, "layer_types", None) or ["sliding"] * getattr(config, "num_hidden_layers", 0)
    return Counter(window if "sliding" in kind else None for kind in kinds if kind not in _WITHOUT_PAIRS)


def known_peak(device: torch.device, precision: str) -> float:
    """In TFLOP/s, or 0."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and precision != "fp32" else ""
    return next((peak for known, peak in _PEAKS.items() if known in name), 0)
