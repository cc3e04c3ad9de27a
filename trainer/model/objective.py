"""What DDP wraps: a module from a micro-batch to its summed loss. Two layouts give the same value."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.batch import Batch
from trainer.model.attention import Boundaries
from trainer.model.head import cross_entropy_sum, head_logits, head_loss
from trainer.model.loading import first_position


class Objective(nn.Module):
    layout: str

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model
        self.has_unused_parameters = False  # set by the probe
        self._takes_token_types = "token_type_ids" in inspect.signature(model.base_model.forward).parameters

    def forward(self, batch: Batch) -> Tensor:
        # Dropout follows the micro-batch, whichever rank runs it and whatever ran before.
        torch.default_generator.manual_seed(batch.dropout_seed)
        if batch.input_ids.is_cuda:
            torch.cuda.manual_seed(batch.dropout_seed)
        return self.loss_sum(batch)

    def loss_sum(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def logits(self, batch: Batch) -> Tensor:  # (tokens, vocabulary)
        """Of every token. Only the probe wants them."""
        raise NotImplementedError

    def _token_types(self, token_type_ids: Tensor) -> dict[str, Tensor]:
        return {"token_type_ids": token_type_ids} if self._takes_token_types else {}


class Padded(Objective):
    """The plain way: a sequence a row, through the model's own forward. The reference, and the fallback."""

    layout = "padded"

    def loss_sum(self, batch: Batch) -> Tensor:
        rows = Boundaries(batch.lengths, batch.input_ids.device)
        logits = self._padded_logits(batch, rows)  # (sequences, longest, vocabulary)
        labelled = logits.flatten(0, 1)[rows.slots[batch.labelled]]
        return cross_entropy_sum(labelled, batch.labels[batch.labelled])

    def logits(self, batch: Batch) -> Tensor:
        rows = Boundaries(batch.lengths, batch.input_ids.device)
        return rows.unpad(self._padded_logits(batch, rows))

    def _padded_logits(self, batch: Batch, rows: Boundaries) -> Tensor:
        input_ids = rows.pad(batch.input_ids, getattr(self.model.config, "pad_token_id", None) or 0)
        token_types = self._token_types(rows.pad(batch.token_type_ids))
        logits = self.model(input_ids=input_ids, attention_mask=rows.real.long(), **token_types).logits
        return logits[:, : input_ids.shape[1]]  # some models pad further by themselves


class Packed(Objective):
    """The fast way: one row without padding, and the head on labelled positions only."""

    layout = "packed"

    def loss_sum(self, batch: Batch) -> Tensor:
        output = self._body(batch)
        # Without labels the head still runs, on one ignored position, or DDP would wait for its gradient.
        positions = batch.labelled if batch.label_count else batch.labelled.new_zeros(1)
        hidden = output.last_hidden_state.squeeze(0).index_select(0, positions)  # (labels, hidden)
        return head_loss(self.model, type(output), hidden, batch.labels[positions])

    def logits(self, batch: Batch) -> Tensor:
        output = self._body(batch)
        return head_logits(self.model, type(output), output.last_hidden_state.squeeze(0))

    def _body(self, batch: Batch) -> Any:
        return self.model.base_model(
            input_ids=batch.input_ids[None],
            position_ids=batch.position_ids[None] + first_position(self.model),
            boundaries=Boundaries(batch.lengths, batch.input_ids.device),
            **self._token_types(batch.token_type_ids[None]),
        )
