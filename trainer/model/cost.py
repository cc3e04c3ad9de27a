"""Counts the arithmetic that a step's result needs, for the log's `tflops` and `mfu`.

Only matrix products count. Padding, unlabelled logits, the masked half of causal attention and anything
that is computed twice do not.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer.model.tuning import unwrapped

# Dense half-precision TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


@dataclass(frozen=True)
class Cost:
    """In floating-point operations, forwards and backwards."""

    per_token: float
    per_label: float
    per_pair: float  # of two tokens in one sequence

    def of(self, tokens: float, labels: float, pairs: float) -> float:
        return self.per_token * tokens + self.per_label * labels + self.per_pair * pairs


def measure_cost(model: Any, causal: bool) -> Cost:
    model = unwrapped(model)
    config, in_body = model.config.get_text_config(), set(model.base_model.modules())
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
                per_token += cost
            else:
                per_label += cost

    heads = getattr(config, "num_attention_heads", 0)
    width = heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    products = 6 if body_learns else 2  # scores and values, and the gradients of their four inputs
    per_pair = 2 * products * width * getattr(config, "num_hidden_layers", 0) * (0.5 if causal else 1)
    return Cost(per_token, per_label, per_pair)


def known_peak(device: torch.device, precision: str) -> float:
    """In TFLOP/s, or 0."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and precision != "fp32" else ""
    return next((peak for known, peak in _PEAKS.items() if known in name), 0)
