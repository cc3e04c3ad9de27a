"""Chooses the layout at start-up, by trying the packed one on this very model against the padded one.

No list of model names would stay true. Nor is comparing losses enough: on fresh weights, sequences
that see each other move the loss by only 1e-4. So the probe compares every token's logits.
"""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface

from data_tools.errors import ShardloopError, first_line
from trainer.data.batch import Batch, pack
from trainer.data.randomness import uniform
from trainer.data.reader import Sequence
from trainer.model.attention import PACKED, NotPackable, packed_attention
from trainer.model.loading import longest_sequence
from trainer.model.objective import Objective, Packed, Padded

log = logging.getLogger("shardloop")

_WATCHED = "shardloop_probe"
_TOLERANCE = 1e-4  # of the largest logit; rounding in fp32 is around 1e-6
_HALF_TOLERANCE = 0.25  # wide enough for a deep model in bf16; a broken kernel is off by the whole value


def choose_objective(model: Any, layout: str, dtype: torch.dtype) -> Objective:
    """Returns it in training mode. `layout` "packed" insists; "auto" falls back, and says why."""
    batch = _probe_batch(model)
    model.eval()
    objective: Objective = Padded(model)
    if layout != "padded":
        own_attention = model.config._attn_implementation
        if (reason := _why_not_packed(model, batch, dtype)) is None:
            objective = Packed(model)
        elif layout == "packed":
            raise ShardloopError(
                f"--layout packed would not be exact for this model: {reason}; use --layout auto"
            )
        else:
            log.warning(
                "using the slower padded layout, as packing would not be exact for this model: %s", reason
            )
            model.set_attn_implementation(own_attention)

    objective(batch).backward()
    objective.has_unused_parameters = any(p.requires_grad and p.grad is None for p in model.parameters())
    model.zero_grad()
    return objective.train()


def _probe_batch(model: Any) -> Batch:
    sequences, max_length = [], longest_sequence(model) or 512
    for number, length in enumerate([5, 12, 12, 23]):
        ids = (uniform(("probe", number), min(length, max_length)) * model.config.vocab_size).astype(np.int64)
        if (pad := getattr(model.config, "pad_token_id", None)) is not None:
            ids[ids == pad] = (pad + 1) % model.config.vocab_size  # RoBERTa gives padding no position
        types = np.arange(len(ids)) % (getattr(model.config, "type_vocab_size", None) or 1)
        sequences.append(Sequence(ids, types, ids))
    return pack(sequences).to(model.device)


def _why_not_packed(model: Any, batch: Batch, dtype: torch.dtype) -> str | None:
    with torch.no_grad():
        expected = Padded(model).logits(batch)
    if not expected.isfinite().all():
        raise ShardloopError(
            "the model's output is not finite before any training; check its weights and config"
        )
    try:
        with torch.no_grad():
            _check_arguments(model, batch)
            model.set_attn_implementation(PACKED)
            _check_logits(Packed(model), batch, expected)
        if batch.input_ids.is_cuda and dtype != torch.float32:
            _check_half_precision(Packed(model), batch, expected, dtype)
    except torch.OutOfMemoryError:
        raise
    except NotPackable as error:
        return str(error)
    except Exception as error:  # a model that was never meant for this can fail in any way
        return f"it fails on packed input ({type(error).__name__}: {first_line(error)})"
    return None


def _check_arguments(model: Any, batch: Batch) -> None:
    """A short batch cannot show a long window. So look at what the model asks of its masks."""
    window_mask = torch.ones(1, 1, 1, 1, dtype=torch.bool)  # a marker, to see which layers are handed it
    layers = []

    def watch_mask(**arguments: Any) -> torch.Tensor | None:
        if arguments.get("use_vmap"):
            raise NotPackable("it lays a pattern of its own over the attention mask")
        return window_mask if arguments.get("local_size") else None

    def watch_attention(module: Any, q: Any, k: Any, v: Any, attention_mask: Any, **arguments: Any) -> Any:
        layers.append(module)
        if attention_mask is window_mask and not arguments.get("sliding_window"):
            raise NotPackable("its attention window is only in the mask")
        return packed_attention(
            module, q, k, v, None if attention_mask is window_mask else attention_mask, **arguments
        )

    AttentionMaskInterface.register(_WATCHED, watch_mask)
    AttentionInterface.register(_WATCHED, watch_attention)
    model.set_attn_implementation(_WATCHED)
    if model.config._attn_implementation == _WATCHED:
        Packed(model).logits(batch)
    if not layers:
        raise NotPackable("its attention cannot be replaced")


def _check_logits(packed: Packed, batch: Batch, expected: torch.Tensor) -> None:
    logits = packed.logits(batch)
    others = torch.ones_like(batch.input_ids, dtype=torch.bool)
    others[batch.lengths[0] : sum(batch.lengths[:2])] = False  # all but the second sequence
    changed = batch.input_ids.where(others, (batch.input_ids + 1) % packed.model.config.vocab_size)
    if not torch.equal(packed.logits(replace(batch, input_ids=changed))[others], logits[others]):
        raise NotPackable("one sequence affects its neighbour")
    if not _close(logits, expected, _TOLERANCE):
        raise NotPackable("its logits differ from those on padded input")


def _check_half_precision(packed: Packed, batch: Batch, expected: torch.Tensor, dtype: torch.dtype) -> None:
    """A GPU takes another kernel in half precision, so that one is tried too, in both directions."""
    with torch.autocast(batch.input_ids.device.type, dtype):
        logits = packed.logits(batch)
    torch.autograd.grad(logits.float().mean(), packed.model.get_input_embeddings().weight)
    if not _close(logits.float(), expected, _HALF_TOLERANCE):
        raise NotPackable("its logits in half precision differ from those on padded input")


def _close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return bool((actual - expected).abs().max() <= tolerance * expected.abs().max())
