"""Takes a loaded model to the objective that an engine trains: on its device, probed, and made fast."""

import logging
from typing import Any

import torch
from transformers.activations import NewGELUActivation

from data_tools.errors import ShardloopError
from trainer.allocator import keep_freed_memory
from trainer.config import Config
from trainer.distributed import Ranks
from trainer.model.compiling import compile_objective
from trainer.model.cross_entropy import lean_cross_entropy_sum
from trainer.model.dropout import use_quick_dropout
from trainer.model.head import align_vocabulary
from trainer.model.kernels import try_flash
from trainer.model.linear import suits_this_cpu, use_onednn
from trainer.model.objective import Objective, Packed, Padded
from trainer.model.probe import choose_layout, choose_objective, narrow_last_layer, probe_batch
from trainer.model.tuning import unwrapped
from trainer.run import DTYPES

log = logging.getLogger("shardloop")


def make_objective(model: Any, config: Config, ranks: Ranks) -> Objective:
    device, dtype = ranks.device, DTYPES[config.precision]
    if device.type == "cuda" and (fault := try_flash(device, dtype)):
        log.warning("FlashAttention fails here (%s), so attention runs on padded rows", fault)
    if config.revision > 1:
        _fuse_gelu(model)
    if config.partitions_weights:
        objective = _for_zero_3(unwrapped(model), config, ranks)
    elif config.zero:  # without DDP's trial of a backward pass, whose gradients might not fit
        objective = choose_layout(model.to(device), config.layout, dtype, config.causal).train()
    else:
        objective = choose_objective(model.to(device), config.layout, dtype, config.causal)

    if device.type == "cpu":
        if not config.zero:  # whose purpose is to give memory back
            keep_freed_memory()
        if config.revision > 1:
            use_quick_dropout(model)
            objective.quick_dropout = True
            if not config.compile:  # which fuses the plain one
                objective.cross_entropy = lean_cross_entropy_sum
            if dtype == torch.float32 and not (config.compile or config.zero) and suits_this_cpu():
                use_onednn(model)
    elif dtype != torch.float32 and not config.partitions_weights:
        align_vocabulary(objective.model)

    if not (config.causal or config.zero or config.compile or config.gradient_checkpointing):
        narrow_last_layer(objective)  # after all other changes to the model, as a later one turns it off
    if config.compile and objective.layout != "packed":
        log.warning("--compile has no effect on the padded layout, whose shapes change in two directions")
    elif config.compile and not config.only_looks:
        example = probe_batch(objective.model, [100 + number % 50 for number in range(config.batch_size)])
        autocast = torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=not config.zero)
        compile_objective(objective, example, autocast)
    return objective


def _fuse_gelu(model: Any) -> None:
    """GPT-2 spells its GELU out in eight operations, and keeps most results for the backward pass."""
    for name, module in list(model.named_modules()):
        if type(module) is NewGELUActivation:
            model.set_submodule(name, torch.nn.GELU(approximate="tanh"))


def _for_zero_3(model: Any, config: Config, ranks: Ranks) -> Objective:
    """The model stays on the host, until DeepSpeed takes it to the devices in slices."""

    def probe() -> tuple[str, str]:  # for rank 0, which alone has the weights
        layout = choose_layout(model, config.layout, DTYPES[config.precision], config.causal).layout
        return layout, model.config._attn_implementation

    if Padded(model).separate_experts:
        raise ShardloopError(
            "ZeRO-3 fetches a module's weights from all ranks at once, and this model's ranks would call "
            "different experts; use --deepspeed zero2-offload"
        )
    layout, attention = ranks.from_main(probe)
    model.set_attn_implementation(attention)
    if model.can_generate():  # ranks whose `generate` stopped at different tokens would hang
        model.generation_config = ranks.from_main(lambda: model.generation_config)
    return (Packed if layout == "packed" else Padded)(model).train()
