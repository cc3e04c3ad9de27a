"""The settings of a run. One definition gives the flag, its help and its key in a `--config` file.

arguments.py fills them in from the user; plan.py then works out those that were left open.
"""

import argparse
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_tools.arguments import below_one, natural, non_negative, positive, positive_int, probability, share
from data_tools.inputs import expand_home


def _setting(default: Any, group: str, help: str, type: Any = str, **options: Any) -> Any:
    return field(default=default, metadata={"group": group, "help": help, "type": type, **options})


def _path(text: str) -> Path:
    if not text.strip():
        raise argparse.ArgumentTypeError("must be a path, and is empty")
    return expand_home(text)


def _duration(text: str) -> int:
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        if total := ((days * 24 + hours) * 60 + minutes) * 60 + seconds:
            return total
    raise argparse.ArgumentTypeError(f"must be a time above zero, as HH:MM:SS or D-HH:MM:SS, not {text!r}")


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", text):
        raise argparse.ArgumentTypeError(f"must be auto, cpu, cuda or cuda:N, not {text!r}")
    return text


@dataclass(frozen=True)
class Config:
    shards_index: str = _setting("", "data", "an index, or a list, folder or glob of token shards (required)")
    tokenizer_dir: str = _setting("", "data", "the tokenizer (default: that of --model_name_or_path)")
    cache_dir: Path | None = _setting(
        None, "data", "for indexes made at start (default: OUTPUT_DIR/cache)", _path
    )
    shuffle_buffer: int = _setting(10_000, "data", "records that are shuffled together", natural)
    num_workers: int = _setting(4, "data", "loader processes of each rank, at most one a core", natural)

    task: str = _setting("mlm", "task", "what to learn", choices=["mlm"])
    seed: int = _setting(42, "task", "decides the first weights, the order, masks and dropout", natural)
    mlm_probability: float = _setting(0.15, "task", "share of tokens to predict", probability)
    max_seq_length: int = _setting(
        0, "task", "longer records are cut into several (default: the model's, at most 2048)", positive_int
    )

    model_config: Path | None = _setting(
        None, "model", "a transformers config.json to start afresh from", _path
    )
    model_name_or_path: str = _setting("", "model", "a pretrained model to continue from")
    max_position_embeddings: int = _setting(512, "model", "positions of a new model", positive_int)

    max_steps: int = _setting(100_000, "length", "optimiser updates in the run", positive_int)
    epochs: int | None = _setting(
        None, "length", "instead of --max_steps; validates and saves after each", positive_int
    )
    batch_size: int = _setting(32, "length", "sequences in a micro-batch", positive_int)
    grad_accum: int = _setting(2, "length", "micro-batches of each rank in a step", positive_int)
    global_batch_size: int = _setting(
        0, "length", "sequences in a step on any number of ranks, instead of --grad_accum", positive_int
    )
    stop_at_step: int | None = _setting(
        None, "length", "save and exit here; the schedule is kept", positive_int
    )
    time_limit: int | None = _setting(
        None, "length", "save and exit after this long", _duration, metavar="HH:MM:SS"
    )

    lr: float = _setting(2e-4, "optimiser", "peak learning rate", positive)
    min_lr: float = _setting(0.0, "optimiser", "where the decay ends", non_negative)
    schedule: str = _setting(
        "linear", "optimiser", "decay after warm-up", choices=["linear", "cosine", "constant"]
    )
    warmup_ratio: float = _setting(0.06, "optimiser", "share of the steps that warm up", share)
    warmup_steps: int | None = _setting(None, "optimiser", "instead of --warmup_ratio", natural)
    weight_decay: float = _setting(0.01, "optimiser", "of all but biases and norms", non_negative)
    betas: tuple[float, float] = _setting(
        (0.9, 0.999), "optimiser", "of AdamW", below_one, nargs=2, metavar="B"
    )
    max_grad_norm: float = _setting(
        1.0, "optimiser", "clip the gradient to this norm; 0 does not", non_negative
    )

    device: str = _setting("auto", "hardware", "auto, cpu, cuda or cuda:N", _device)
    precision: str = _setting(
        "auto",
        "hardware",
        "auto is bf16 on a GPU that has it, fp16 on other GPUs, fp32 on a CPU",
        choices=["auto", "fp32", "bf16", "fp16"],
    )
    layout: str = _setting(
        "auto", "hardware", "auto is packed wherever that is exact", choices=["auto", "packed", "padded"]
    )
    rank_timeout: int = _setting(600, "hardware", "seconds that a rank waits for the others", positive_int)

    eval_index: str = _setting(
        "", "validation", "as --shards_index (default: the split that `build` held out)"
    )
    eval_every: int = _setting(
        0, "validation", "in steps, and at the last (default: --save_every)", positive_int
    )

    output_dir: Path = _setting(
        None, "output", "the run's folder; a run in it is continued (required)", _path
    )
    log_every: int = _setting(100, "output", "in steps, and at the last", positive_int)
    save_every: int = _setting(5000, "output", "in steps, and at the last", positive_int)
    keep_last: int | None = _setting(
        None, "output", "keep this many checkpoints, and the best one (default: all)", positive_int
    )
    resume_from: Path | None = _setting(
        None, "output", "continue from this checkpoint, or this run's newest", _path
    )

    dry_run: bool = _setting(False, "looking", "print the plan and exit", bool)
    show_step: int | None = _setting(None, "looking", "print the text of this step and exit", positive_int)

    given: frozenset[str] = frozenset()  # the names that the user set

    @property
    def only_looks(self) -> bool:
        return self.dry_run or self.show_step is not None
