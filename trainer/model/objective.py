"""What DDP wraps: a module from a micro-batch to its summed loss. Two layouts give the same value."""

import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.batch import Batch
from trainer.model.cross_entropy import CrossEntropy, cross_entropy_sum
from trainer.model.head import Lockstep, head_logits, head_loss, run_head
from trainer.model.kernels import Boundaries
from trainer.model.last_layer import FeedForward, only_at
from trainer.model.loading import first_position

_SEPARATE_EXPERT = re.compile(r"experts?[._]\d+\.")
_ROUTED = {"output_router_logits": True}


class Objective(nn.Module):
    layout: str

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model
        self.has_unused_parameters = False  # this and the next are set by the probe
        self.last_feed_forward: FeedForward | None = None
        self.lockstep: Lockstep | None = None  # set by the DeepSpeed engine
        self.quick_dropout = False  # this and the next are for preparing.py to change
        self.cross_entropy: CrossEntropy = cross_entropy_sum
        self.balance_weight = _balance_weight(model)
        self.separate_experts = [
            p for n, p in model.named_parameters() if p.requires_grad and _SEPARATE_EXPERT.search(n)
        ]
        accepted = inspect.signature(model.base_model.forward).parameters
        # GPT-2 takes token types too, and would add the embedding of token 0 everywhere.
        has_types = getattr(model.config, "type_vocab_size", None) or not model.can_generate()
        self._takes_token_types = "token_type_ids" in accepted and has_types
        self._no_cache = {"use_cache": False} if "use_cache" in accepted else {}

    def forward(self, batch: Batch) -> Tensor:  # (2,)
        """The loss, summed over the labels; and on the same scale an MoE's balance loss, or else 0."""
        # Dropout follows the micro-batch, whichever rank runs it and whatever ran before.
        torch.default_generator.manual_seed(batch.dropout_seed)
        if batch.input_ids.is_cuda:
            torch.cuda.manual_seed(batch.dropout_seed)
        # An idle expert gets a gradient of zero, or the other ranks would wait. This term comes first, so
        # that the backward pass reaches it last, and all ranks finish their experts in one order.
        nothing = sum(0 * weight.sum() for weight in self.separate_experts)
        loss_sum, balance = self.losses(batch, balanced=self.training and self.balance_weight > 0)

        # The balance loss is a mean over the micro-batch. Counted once for each label, it is a mean
        # over the step too, which does not grow with accumulation; and a filler adds nothing.
        balance_sum = torch.zeros_like(loss_sum) + nothing + balance * self.balance_weight * batch.label_count
        return torch.stack([loss_sum, balance_sum])

    def losses(self, batch: Batch, balanced: bool) -> tuple[Tensor, Tensor | float]:
        raise NotImplementedError

    def logits(self, batch: Batch) -> Tensor:  # (tokens, vocabulary)
        """Of every token. Only the probe wants them."""
        raise NotImplementedError

    def _options(self, token_type_ids: Tensor, balanced: bool) -> dict[str, Any]:
        types = {"token_type_ids": token_type_ids} if self._takes_token_types else {}
        return types | self._no_cache | (_ROUTED if balanced else {})


def _balance_weight(model: Any) -> float:
    """Of the loss that spreads an MoE's tokens over its experts. transformers leaves it off by default."""
    if not hasattr(model.config, "output_router_logits"):
        return 0.0
    names = ("router_aux_loss_coef", "aux_loss_coef")
    return next((getattr(at, n) or 0.0 for at in (model, model.config) for n in names if hasattr(at, n)), 0.0)


def _balance(output: Any) -> Tensor | float:
    return 0.0 if (loss := getattr(output, "aux_loss", None)) is None else loss


class Padded(Objective):
    """The plain way: a sequence a row, through the model's own forward. The reference, and the fallback."""

    layout = "padded"

    def losses(self, batch: Batch, balanced: bool) -> tuple[Tensor, Tensor | float]:
        rows = Boundaries(batch.lengths, batch.input_ids.device)
        logits, balance = self._run(batch, rows, balanced)  # (sequences, longest, vocabulary)
        logits = logits.flatten(0, 1)[rows.slots[batch.labelled]]
        return cross_entropy_sum(logits, batch.labels[batch.labelled]), balance

    def logits(self, batch: Batch) -> Tensor:
        rows = Boundaries(batch.lengths, batch.input_ids.device)
        return rows.unpad(self._run(batch, rows, balanced=False)[0])

    def _run(self, batch: Batch, rows: Boundaries, balanced: bool) -> tuple[Tensor, Tensor | float]:
        input_ids = rows.pad(batch.input_ids, max(getattr(self.model.config, "pad_token_id", None) or 0, 0))
        options = self._options(rows.pad(batch.token_type_ids), balanced)
        output = self.model(input_ids=input_ids, attention_mask=rows.real.long(), **options)
        return output.logits[:, : input_ids.shape[1]], _balance(output)  # some models pad further


class Packed(Objective):
    """The fast way: one row without padding, and the head on labelled positions only."""

    layout = "packed"

    def losses(self, batch: Batch, balanced: bool) -> tuple[Tensor, Tensor | float]:
        # Without labels the head still runs, on one ignored position, or DDP would wait for its gradient.
        positions = batch.labelled if batch.label_count else batch.labelled.new_zeros(1)
        with only_at(positions, self.last_feed_forward):
            output = self._body(batch, balanced)
        hidden = output.last_hidden_state.squeeze(0).index_select(0, positions)  # (labels, hidden)
        balance: Tensor | float = 0.0
        if balanced:  # by the model's own formula, which needs its routers' logits and none of its head's
            routed = type(output)(last_hidden_state=hidden[None, :1], router_logits=output.router_logits)
            balance = _balance(run_head(self.model, routed, **_ROUTED))
        labels = batch.labels[positions]
        return head_loss(self.model, type(output), hidden, labels, self.cross_entropy, self.lockstep), balance

    def logits(self, batch: Batch) -> Tensor:
        output = self._body(batch, balanced=False)
        return head_logits(self.model, type(output), output.last_hidden_state.squeeze(0))

    def _body(self, batch: Batch, balanced: bool) -> Any:
        return self.model.base_model(
            input_ids=batch.input_ids[None],
            position_ids=batch.position_ids[None] + first_position(self.model),
            boundaries=Boundaries(batch.lengths, batch.input_ids.device, self.quick_dropout),
            **self._options(batch.token_type_ids[None], balanced),
        )
