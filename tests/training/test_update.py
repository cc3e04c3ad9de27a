"""The update is one and the same, however a step is cut: real torchrun jobs of 1, 2 and 3 ranks."""

import json

import pytest
import reference
import torch
from support import column, masked_records, metrics, start, start_cases, trainer_state, weights, write_shard
from transformers import AutoModelForMaskedLM, get_linear_schedule_with_warmup

from trainer import JsonlShardDataset, StreamConfig

RANKS, LAYOUTS = [1, 2, 3], ["packed", "padded"]
CURVES = {1: LAYOUTS, 2: LAYOUTS, 3: ["packed"]}
SEVEN = masked_records([(24, 20), (3, 1), (11, 0), (17, 2), (5, 5), (1, 1), (20, 3)])
SPARSE = masked_records([(6, 0)] * 7 + [(6, 2)])


@pytest.fixture(scope="module")
def runs(base, toy, tmp_path_factory):
    """A folder with the run `NAME-RANKS` for each case and rank count."""
    root = tmp_path_factory.mktemp("updates")
    seven = write_shard(root / "seven.jsonl", SEVEN)
    own = base | {"shards_index": seven, "model_config": toy / "plain.json", "batch_size": 2}
    # Warm-up starts from 0, so step 1 leaves the weights as they were; and with a first beta of 0,
    # Adam's first moment is the gradient itself.
    one_step = own | {"max_steps": 1, "warmup_steps": 1, "betas": (0, 0.999), "max_grad_norm": 0}
    several = {
        "global_batch_size": 5,
        "max_steps": 9,
        "warmup_steps": 2,
        "save_every": 1,
        "weight_decay": 0.5,
    }
    for ranks in RANKS:
        cases = {
            **{
                f"gradient-{layout}": one_step | {"layout": layout, "eval_index": seven} for layout in LAYOUTS
            },
            **{f"curve-{layout}": base | {"layout": layout, "max_steps": 20} for layout in CURVES[ranks]},
            "steps": own | several,
            "lines": own | several | {"log_every": 4},
            "reductions": base | {"batch_size": 2, "max_steps": 3, "meddle": {"count_reductions": ranks > 1}},
            "sparse": own
            | {"shards_index": write_shard(root / "sparse.jsonl", SPARSE), "global_batch_size": 4},
            "validation": base | {"max_steps": 1, "warmup_steps": 1, "batch_size": 5 - ranks},
        }
        cases |= {"workers": base | {"max_steps": 20, "num_workers": 2}} if ranks == 2 else {}
        listed = [case | {"output_dir": root / f"{name}-{ranks}"} for name, case in cases.items()]
        start_cases(ranks, listed).succeed()
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ranks", RANKS)
def test_one_step_gives_the_loss_and_gradient_of_one_padded_batch(runs, ranks, layout):
    run = runs / f"gradient-{layout}-{ranks}"
    loss, expected = reference.loss_and_gradients(run / "step-1", SEVEN)
    state = trainer_state(run / "step-1")["optimizer"]["state"]
    assert reference.relative_error({name: state[name]["exp_avg"] for name in state}, expected) < 1e-5
    assert column(run, "loss") == pytest.approx([loss], rel=1e-5)
    assert column(run, "eval_loss") == pytest.approx([loss], rel=1e-5)
    assert (column(run, "tokens"), column(run, "labels")) == ([81], [32])
    assert json.loads((run / "run.json").read_text())["settings"]["layout"] == layout


@pytest.mark.parametrize("ranks", RANKS)
def test_a_run_follows_a_plain_loop_with_clipping_decay_and_short_last_steps(runs, ranks):
    run = runs / f"steps-{ranks}"
    model = AutoModelForMaskedLM.from_pretrained(runs / "gradient-packed-1" / "step-1")
    exempt = {name for name, _ in model.named_parameters() if "bias" in name or "LayerNorm" in name}
    groups = [
        {"params": [p for name, p in model.named_parameters() if name not in exempt], "weight_decay": 0.5},
        {"params": [p for name, p in model.named_parameters() if name in exempt], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3)
    scheduler = get_linear_schedule_with_warmup(optimizer, 2, 9)
    dataset = JsonlShardDataset(StreamConfig(runs / "seven.jsonl"))
    epochs = [[{name: row.tolist() for name, row in item.items()} for item in dataset] for _ in range(5)]
    batches = [part for records in epochs for part in (records[:5], records[5:])]

    for line, records in zip(metrics(run), batches[:9], strict=True):
        loss = model(**reference.padded(records)).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        expected = (loss.item(), norm, scheduler.get_last_lr()[0])
        assert (line["loss"], line["grad_norm"], line["lr"]) == pytest.approx(expected, rel=1e-5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert max(column(run, "grad_norm")) > 1, "the case must clip"
    saved = weights(run / "final")
    assert reference.relative_error(saved, {name: model.state_dict()[name] for name in saved}) < 1e-5


@pytest.mark.parametrize("ranks", RANKS)
def test_with_dropout_any_rank_and_worker_count_gives_one_curve(runs, ranks):
    expected = {layout: column(runs / f"curve-{layout}-1", "loss") for layout in LAYOUTS}
    assert len(expected["packed"]) == 20
    assert expected["packed"] != pytest.approx(expected["padded"], abs=1e-4), "dropout must be on"
    for layout in CURVES[ranks]:
        assert column(runs / f"curve-{layout}-{ranks}", "loss") == pytest.approx(expected[layout], abs=1e-4)
    assert column(runs / "workers-2", "loss") == column(runs / "curve-packed-2", "loss")


@pytest.mark.parametrize("ranks", [2, 3])
def test_gradients_cross_the_network_once_a_step(runs, ranks):
    run = runs / f"reductions-{ranks}"
    reduced = [json.loads(line) for line in (run / "reduced-0.jsonl").read_text().splitlines()]
    parameters = AutoModelForMaskedLM.from_pretrained(run / "final").num_parameters()
    assert [sum(size for step, size in reduced if step == number) for number in (1, 2, 3)] == [parameters] * 3


@pytest.mark.parametrize("ranks", RANKS)
def test_a_line_has_the_mean_per_label_over_all_ranks_since_the_last(runs, ranks):
    losses, labels = column(runs / "steps-1", "loss"), [0, *column(runs / "steps-1", "labels")]
    expected = [
        sum(losses[k] * (labels[k + 1] - labels[k]) for k in range(a, b)) / (labels[b] - labels[a])
        for a, b in ((0, 4), (4, 8), (8, 9))
    ]
    assert column(runs / f"lines-{ranks}", "loss") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("ranks", RANKS)
def test_a_step_without_labels_logs_no_loss_and_harms_nothing(runs, ranks):
    lines = metrics(runs / f"sparse-{ranks}")
    empty = [line for line in lines if line["loss"] is None]
    assert len(empty) == 4 and all(line["grad_norm"] == 0 for line in empty)
    assert all(0.5 < line["loss"] < 10 for line in lines if line not in empty)
    assert all(tensor.isfinite().all() for tensor in weights(runs / f"sparse-{ranks}" / "final").values())


def test_validation_has_one_value_for_any_batch_size_and_rank_count(runs):
    first, *others = (column(runs / f"validation-{ranks}", "eval_loss") for ranks in RANKS)
    assert len(first) == 1 and others == [pytest.approx(first, rel=1e-6)] * 2


def test_validation_does_not_change_training(train):
    often, once = train("often", eval_every=1, num_workers=1), train("once")
    assert (len(column(often, "eval_loss")), len(column(once, "eval_loss"))) == (8, 1)
    torch.testing.assert_close(weights(often / "final"), weights(once / "final"), rtol=0, atol=0)
    assert column(often, "eval_loss")[-1] == column(once, "eval_loss")[-1]


def test_validation_masks_are_the_same_every_time(train):
    first, *later = column(train(lr=1e-30, weight_decay=0, eval_every=2), "eval_loss")
    assert later == [pytest.approx(first, rel=1e-7)] * 3


def test_eight_ranks_on_fewer_shards_give_the_same_curve(runs, base, tmp_path):
    start(8, base | {"output_dir": tmp_path / "out", "max_steps": 20, "num_workers": 1}).succeed()
    assert len(list(base["shards_index"].glob("*.jsonl"))) < 8
    assert column(tmp_path / "out", "loss") == pytest.approx(
        column(runs / "curve-packed-1", "loss"), abs=1e-4
    )
