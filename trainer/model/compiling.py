"""`--compile`: each layer and the loss are compiled once, for any number of tokens.

Only the token count changes between packed batches, so it is the one symbolic size. Attention needs the
single lengths, and stays outside. The layers of a model share their code, and so one compilation.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch

from data_tools.errors import ShardloopError, cause_of
from trainer.data.batch import Batch
from trainer.model.last_layer import layers_of
from trainer.model.objective import Objective

log = logging.getLogger("shardloop")


def compile_objective(objective: Objective, example: Batch, autocast: torch.autocast) -> None:
    """The kernels are tuned for `example`. It must be the same at every start, or a resume is not exact."""
    import torch._dynamo.config
    import torch.fx.experimental._config

    torch._dynamo.config.optimize_ddp = False  # it cuts a whole model's graph at DDP's buckets
    torch._dynamo.config.recompile_limit = 32  # a decorator of transformers counts once for all its uses
    torch._dynamo.config.specialize_float = True
    torch.fx.experimental._config.use_duck_shape = False  # sizes that are equal by chance stay apart

    for layer in layers_of(objective.model.base_model):
        layer.forward = _in_training(layer.forward)
    objective.cross_entropy = _in_training(objective.cross_entropy)

    log.info("compiling, which takes a minute or two")
    try:
        with autocast:
            loss_sums = objective(example)
        loss_sums.sum().backward()
    except torch._dynamo.exc.TorchDynamoException as error:
        raise ShardloopError(
            f"--compile failed ({cause_of(error)}); it needs a C++ compiler, and on a GPU Triton. "
            "Install those, or leave the flag out"
        ) from error
    objective.zero_grad()


def _in_training(function: Callable[..., Any]) -> Callable[..., Any]:
    """Validation and a hook's `generate` would each need a compilation of their own."""
    compiled = torch.compile(function, dynamic=True)
    return lambda *args, **kwargs: (compiled if torch.is_grad_enabled() else function)(*args, **kwargs)
