"""The optimiser and its schedule, and their state keyed by parameter name."""

import math
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from trainer.config import Config


def make_optimizer(model: nn.Module, config: Config) -> Optimizer:
    """AdamW. Matrices decay; biases and the gains of norms, which are the vectors, do not."""
    named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [
        {"params": [(name, p) for name, p in named if p.ndim >= 2], "weight_decay": config.weight_decay},
        {"params": [(name, p) for name, p in named if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=1e-8, fused=True)


def make_scheduler(optimizer: Optimizer, config: Config) -> LambdaLR:
    """A straight line from 0 up to `lr`, then the decay that reaches `min_lr` as the run ends."""
    warmup, floor = config.warmup_steps or 0, config.min_lr / config.lr

    def share_of_peak(steps_done: int) -> float:
        if steps_done < warmup:
            return steps_done / warmup
        progress = (steps_done - warmup) / max(config.max_steps - warmup, 1)
        left = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
        return floor + (1 - floor) * left[config.schedule]

    return LambdaLR(optimizer, share_of_peak)


def state_by_name(optimizer: Optimizer) -> dict[str, Any]:
    """Like `state_dict()`, with names in place of positions, so that it does not depend on the grouping."""
    saved = optimizer.state_dict()
    names = _names(optimizer)
    return {
        "state": {names[number]: state for number, state in saved["state"].items()},
        "param_groups": [group | {"params": group["param_names"]} for group in saved["param_groups"]],
    }


def load_state_by_name(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    numbers = {name: number for number, name in enumerate(_names(optimizer))}
    lr = {name: group["lr"] for group in saved["param_groups"] for name in group["params"]}
    groups = [group | {"lr": lr[group["param_names"][0]]} for group in optimizer.state_dict()["param_groups"]]
    state = {numbers[name]: state for name, state in saved["state"].items()}
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _names(optimizer: Optimizer) -> list[str]:
    return [name for group in optimizer.param_groups for name in group["param_names"]]
