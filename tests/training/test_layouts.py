"""The packed layout against the model's own forward, and the probe that chooses between them."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import reference
import torch
from support import masked_records
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForMaskedLM

from data_tools.errors import ShardloopError
from trainer.data.batch import filler, pack
from trainer.data.reader import Sequence
from trainer.model import head, kernels
from trainer.model.attention import stock_attention
from trainer.model.probe import choose_objective, narrow_last_layer
from trainer.model.tuning import enable_gradient_checkpointing

RECORDS = masked_records([(3, 1), (19, 6), (7, 0), (7, 7), (1, 1), (30, 2)])
BATCH = pack([Sequence(*map(np.array, record.values())) for record in RECORDS])
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
MODELS = {
    "bert": SIZES,
    "roberta": SIZES,
    "electra": SIZES | {"embedding_size": 16},
    "albert": SIZES | {"embedding_size": 16},
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48},
    "modernbert": SIZES
    | {"local_attention": 8, "attention_dropout": 0.1}
    | {f"{role}_token_id": 2 for role in ("bos", "eos", "cls", "sep")},
    "deberta-v2": SIZES | {"type_vocab_size": 2},
    "convbert": SIZES | {"embedding_size": 32},
    "mpnet": SIZES,
}
NOT_PACKABLE = {"deberta-v2", "convbert", "mpnet"}


def tiny(kind="bert"):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=40, pad_token_id=1, initializer_range=0.2, **MODELS[kind])
    return AutoModelForMaskedLM.from_config(config)


def objective_of(model, layout="auto"):
    narrow_last_layer(objective := choose_objective(model, layout, torch.float32))
    return objective.eval()


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("layout", ["auto", "padded"])
def test_loss_and_gradients_equal_the_models_own(kind, layout):
    model, inputs = tiny(kind).eval(), reference.padded(RECORDS, pad=1)
    if kind in ("distilbert", "modernbert", "mpnet"):
        del inputs["token_type_ids"]
    expected = model(**inputs).loss
    expected.backward()

    objective = objective_of(tiny(kind), layout)
    loss = objective(BATCH)[0] / BATCH.label_count
    loss.backward()
    assert objective.layout == ("padded" if layout == "padded" or kind in NOT_PACKABLE else "packed")
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert reference.relative_error(reference.gradients(objective.model), reference.gradients(model)) < 1e-5


@pytest.mark.parametrize(
    ("kernel", "causal", "window"),
    list(product([kernels.by_length, kernels.dense], [False, True], [None, 3])),
)
def test_every_kernel_equals_attention_by_its_formula(kernel, causal, window):
    lengths = (1, 4, 4, 9, 2)
    tensors = [torch.randn(20, 2, 8, generator=torch.manual_seed(n), requires_grad=True) for n in range(3)]
    boundaries = kernels.Boundaries(lengths, torch.device("cpu"))
    actual = kernel(*tensors, boundaries, kernels.Pattern(causal, window, 0.3, 0.0))
    expected = reference.attention(*tensors, lengths, causal, window, 0.3)
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(actual)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, tensors, direction) for output in (actual, expected))
    )


def test_the_flash_operator_takes_our_arguments_and_has_a_gradient():
    """On tensors without values, as it runs only on a GPU. test_gpu.py checks the values."""
    tensors = [torch.empty(20, 2, 8, device="meta", dtype=torch.half, requires_grad=True) for _ in range(3)]
    boundaries = kernels.Boundaries((1, 4, 4, 9, 2), torch.device("meta"))
    output = kernels.jagged(*tensors, boundaries, kernels.Pattern(True, None, 0.3, 0.1))
    assert [t.shape for t in (output, *torch.autograd.grad(output.sum(), tensors))] == [(20, 2, 8)] * 4


def test_changing_one_sequence_leaves_its_neighbours_logits_unchanged():
    objective = objective_of(tiny(), "packed")
    start, stop = sum(BATCH.lengths[:2]), sum(BATCH.lengths[:3])
    changed = BATCH.input_ids.clone()
    changed[start:stop] = 5
    moved = (objective.logits(BATCH) != objective.logits(replace(BATCH, input_ids=changed))).any(dim=1)
    assert moved.nonzero()[:, 0].tolist() == list(range(start, stop))


def test_no_arithmetic_is_spent_on_padding_or_unlabelled_logits():
    objective, outputs = objective_of(tiny(), "packed"), {}
    first, last = objective.model.bert.encoder.layer
    layers = {"body": first.intermediate, "last block": last.intermediate, "head": objective.model.cls}
    # A hook on the last layer itself would be given every position.
    with register_module_forward_hook(lambda module, inputs, output: outputs.update({module: output})):
        objective(BATCH)
    rows = {name: outputs[layer].shape[:-1] for name, layer in layers.items()}
    assert rows == {"body": (1, 67), "last block": (1, 17), "head": (1, 17)}


@pytest.mark.parametrize("kind", ["bert", "roberta", "electra", "distilbert", "modernbert"])
@pytest.mark.parametrize("recomputed_later", [False, True])
def test_narrowing_the_last_layer_changes_neither_gradients_nor_dropout(kind, recomputed_later):
    results = []
    for narrowed in (False, True):
        objective = choose_objective(tiny(kind), "packed", torch.float32)
        if narrowed:
            narrow_last_layer(objective)
            assert objective.last_feed_forward
        if recomputed_later:  # as a hook might
            enable_gradient_checkpointing(objective.model)
        (loss := objective(BATCH)[0]).backward()
        results.append({"loss": loss.detach()} | reference.gradients(objective.model))
    assert reference.relative_error(*results) < 1e-5


def mixes_positions_at_the_end(model):
    last = model.bert.encoder.layer[-1]  # by too little for the probe of the layout to see
    forward = last.forward
    last.forward = lambda *args, **kwargs: (output := forward(*args, **kwargs)) + 0 * output.roll(1, 1)


def drops_within_the_block(model):
    model.bert.encoder.layer[-1].intermediate.intermediate_act_fn = torch.nn.Dropout(0.1)
    torch.nn.init.zeros_(model.bert.encoder.layer[-1].output.dense.weight)  # which hides it at first


def shares_its_layers(model):
    model.bert.encoder.layer[0] = model.bert.encoder.layer[1]


def recomputes_in_its_own_way(model):
    layer = model.bert.encoder.layer[-1]
    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


class RunningMean(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, hidden):
        if self.training:
            self.mean.lerp_(hidden.detach().mean(), 0.1)
        return hidden


def keeps_a_running_statistic(model):
    output = model.bert.encoder.layer[-1].output
    output.LayerNorm = torch.nn.Sequential(output.LayerNorm, RunningMean())


def adds_a_side_path(model):
    dense = model.bert.encoder.layer[-1].output.dense
    dense.register_forward_hook(lambda _, inputs, output: output + inputs[0][..., :32])


def recomputes_half_of_the_block(model):
    output = model.bert.encoder.layer[-1].output
    output.forward = partial(checkpoint, output.forward, use_reentrant=False)


def centres_the_final_states(model):
    def centre(_, inputs, output):
        output.last_hidden_state = output.last_hidden_state - output.last_hidden_state.mean(1)

    model.bert.register_forward_hook(centre)


def adds_dropout_to_the_block(model):
    model.bert.encoder.layer[-1].intermediate.intermediate_act_fn = torch.nn.Dropout(0.1)


@pytest.mark.parametrize(
    "change",
    [
        mixes_positions_at_the_end,
        drops_within_the_block,
        shares_its_layers,
        recomputes_in_its_own_way,
        keeps_a_running_statistic,
        adds_a_side_path,
    ],
)
def test_the_last_layer_stays_whole_where_narrowing_might_show(change):
    change(model := tiny())
    buffers = [buffer.clone() for buffer in model.buffers()]
    objective = objective_of(model, "packed")
    assert objective.last_feed_forward is None
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(list(model.buffers()), buffers, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [adds_a_side_path, recomputes_half_of_the_block, centres_the_final_states, adds_dropout_to_the_block],
)
def test_a_change_to_the_model_after_the_trial_finds_the_last_layer_whole(change):
    results = []
    for narrowed in (False, True):
        objective = choose_objective(tiny(), "packed", torch.float32)
        if narrowed:
            narrow_last_layer(objective)
            assert objective.last_feed_forward
        change(objective.model)  # as `before_train` might
        (loss := objective(BATCH)[0]).backward()
        results.append({"loss": loss.detach()} | reference.gradients(objective.model))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_hooks_that_transformers_leaves_behind_keep_the_last_layer_narrow():
    objective = objective_of(tiny(), "packed")
    with stock_attention(objective.model):
        objective.model(BATCH.input_ids[None], output_hidden_states=True)
    assert objective.last_feed_forward.is_untouched()


def test_the_head_in_chunks_equals_the_head_at_once(monkeypatch):
    results, widths = [], []
    for logits_per_chunk in (10**6, 5 * 40):
        monkeypatch.setattr(head, "LOGITS_PER_CHUNK", logits_per_chunk)
        objective = objective_of(tiny(), "packed")
        objective.model.cls.register_forward_hook(lambda _, inputs, output: widths.append(output.shape[1]))
        loss = objective(BATCH)[0]
        loss.backward()
        results.append({"loss": loss.detach()} | reference.gradients(objective.model))
    assert widths == [17, 5, 5, 5, 2]  # and none is computed twice
    assert reference.relative_error(*results) < 1e-6


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_a_filler_gives_every_parameter_a_gradient_of_zero(layout):
    objective = objective_of(tiny(), layout)
    loss = objective(filler(Sequence(*map(np.array, RECORDS[1].values())))).sum()
    loss.backward()
    assert loss.item() == 0
    assert all((gradient == 0).all() for gradient in reference.gradients(objective.model).values())


def mixes_neighbours(model):
    model.bert.embeddings.register_forward_hook(lambda _, inputs, output: output + 1e-4 * output.roll(1, 1))


def ignores_position_ids(model):
    model.bert.embeddings.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )


def passes(**extra):
    def change(model):
        model.set_attn_implementation("eager")
        layer = model.bert.encoder.layer[0].attention.self
        layer.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | extra), with_kwargs=True)

    return change


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (mixes_neighbours, "one sequence affects its neighbour"),
        (ignores_position_ids, "logits differ"),
        (passes(softcap=50.0), "its attention takes softcap"),
        (passes(boundaries=None), "boundaries do not reach"),
    ],
)
def test_the_probe_falls_back_and_says_why(change, reason, caplog):
    model = tiny()
    change(model)
    assert objective_of(model).layout == "padded"
    assert reason in caplog.text
    with pytest.raises(ShardloopError, match=f"--layout packed .*{reason}"):
        objective_of(model, "packed")


def test_a_window_that_no_layer_uses_is_no_reason_to_fall_back():
    config = AutoConfig.for_model("modernbert", vocab_size=40, pad_token_id=1, **MODELS["modernbert"])
    config.layer_types = ["full_attention"] * 2
    assert objective_of(AutoModelForMaskedLM.from_config(config)).layout == "packed"


def test_the_probe_sees_a_window_that_is_only_in_the_mask_and_longer_than_its_batch(caplog):
    model = tiny("modernbert")
    model.config.local_attention = 128
    for layer in model.model.layers:
        layer.attn.sliding_window = None
    assert objective_of(model).layout == "padded"
    assert "only in the mask" in caplog.text
