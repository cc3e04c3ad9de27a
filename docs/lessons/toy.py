"""What the lessons share: a text, a tiny language model, and a table for the results.

The text is Python's own help topics, a paragraph a record. The model guesses a character from the four
before it. Nothing that a lesson is about happens in this file.
"""

import os
import random
import sys
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn

RANKS, CONTEXT, VOCABULARY = 2, 4, 128
Table = dict[str, dict[str, float]]  # by way of doing it, then by what was measured


def _records() -> list[bytes]:
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    records = sorted({text.encode("ascii", "ignore")[:160] for text in paragraphs} - {b""})
    random.Random(0).shuffle(records)
    return records


_RECORDS = _records()
VALID, TRAIN = _RECORDS[:200], _RECORDS[200:]


def records_of_step(step: int, count: int = 8) -> list[bytes]:
    """The global batch of a step, from 0."""
    return [TRAIN[place % len(TRAIN)] for place in range(step * count, (step + 1) * count)]


def my_share(records: list[bytes]) -> list[bytes]:
    return records[dist.get_rank() :: RANKS]


def label_count(records: list[bytes]) -> int:
    return sum(map(len, records))


class Model(nn.Module):
    """The same weights every time. Its forward pass gives the loss, summed over a micro-batch's labels."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Embedding(VOCABULARY, 16),
            nn.Flatten(),
            nn.Linear(CONTEXT * 16, width),
            nn.GELU(),
            nn.Linear(width, VOCABULARY),
        )

    def forward(self, records: list[bytes]) -> Tensor:
        windows = torch.cat(
            [torch.tensor([0] * CONTEXT + list(r)).unfold(0, CONTEXT + 1, 1) for r in records]
        )
        logits = self.layers(windows[:, :-1])  # (labels, vocabulary)
        return nn.functional.cross_entropy(logits.float(), windows[:, -1], reduction="sum")


@torch.no_grad()
def mean_loss(model: nn.Module, records: list[bytes] = VALID) -> float:
    return model(records).item() / label_count(records)


def gradient(model: nn.Module) -> Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def gradient_error(model: nn.Module, records: list[bytes]) -> float:
    """How far a new model's gradient is from that of one fp32 batch in one process, as a share of that."""
    reference = Model(width=model.get_parameter("layers.2.bias").numel())
    (reference(records) / label_count(records)).backward()
    return ((gradient(model) - gradient(reference)).norm() / gradient(reference).norm()).item()


def show(table: Table) -> None:
    if dist.get_rank() == 0:
        columns = list(next(iter(table.values())))
        rows = [["", *columns], *([way, *(f"{row[c]:.4g}" for c in columns)] for way, row in table.items())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for way, *cells in rows:
            print(way.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep=" | ", flush=True)


def run(lesson: Callable[[], Table]) -> None:
    if os.environ.get("WORLD_SIZE") != str(RANKS):
        sys.exit(f"start it with: torchrun --standalone --nproc_per_node {RANKS} {sys.argv[0]}")
    dist.init_process_group("gloo")
    show(lesson())
    dist.barrier()
    dist.destroy_process_group()
