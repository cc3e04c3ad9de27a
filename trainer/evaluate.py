"""The validation loss: the mean over every labelled token of the split, however it is dealt to the ranks."""

import torch

from trainer.data.loader import Loader
from trainer.data.steps import Steps
from trainer.engine import Engine


def evaluate(engine: Engine, valid: Steps, workers: int) -> float | None:
    """None if the split has no labels. Always reads epoch 1, so that the masks are always the same."""
    loss_sum, labels = torch.zeros((), dtype=torch.float64, device=engine.ranks.device), 0
    engine.model.eval()
    with Loader(valid, range(1, valid.per_epoch + 1), workers, engine.ranks.device) as loader:
        for micro_batches in loader:
            loss_sum += sum(engine.loss_sum(batch).double() for batch in micro_batches)
            labels += sum(batch.label_count for batch in micro_batches)
    engine.model.train()
    total_loss, total_labels = engine.ranks.sum(loss_sum.item(), labels)  # ranks wait here
    return total_loss / total_labels if total_labels else None
