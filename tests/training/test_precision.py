"""Autocast and the scaler, on two ranks."""

import pytest
import torch
from support import column, metrics, saved_steps, start_cases, trainer_state, weights


@pytest.fixture(scope="module")
def runs(base, toy, tmp_path_factory):
    root = tmp_path_factory.mktemp("precision")
    # With only a handful of labels in a step, fp16 would also overflow by itself.
    plain = base | {"model_config": toy / "plain.json", "save_every": 1, "mlm_probability": 0.6}
    cases = {name: plain | {"precision": name} for name in ("fp32", "bf16", "fp16")}
    cases["padded"] = cases["bf16"] | {"layout": "padded"}
    cases["overflow"] = cases["fp16"] | {"meddle": {"overflow": 4}}
    start_cases(2, [case | {"output_dir": root / name} for name, case in cases.items()]).succeed()
    return root


@pytest.mark.parametrize(("name", "tolerance"), [("bf16", 0.02), ("padded", 0.02), ("fp16", 0.003)])
def test_half_precision_follows_fp32_with_fp32_weights(runs, name, tolerance):
    for key in ("loss", "grad_norm"):  # a norm that was taken before unscaling would be 65,536 times as large
        assert column(runs / name, key) == pytest.approx(column(runs / "fp32", key), rel=tolerance)
    assert column(runs / name, "loss") != pytest.approx(column(runs / "fp32", "loss"), rel=1e-6)
    assert {tensor.dtype for tensor in weights(runs / name / "final").values()} == {torch.float32}


def test_only_fp16_has_a_scaler(runs):
    assert column(runs / "fp16", "loss_scale") == [65536] * 8
    assert column(runs / "bf16", "loss_scale") == []


def test_an_overflow_on_one_rank_skips_the_update_lowers_the_scale_and_is_logged(runs):
    run = runs / "overflow"
    before, skipped, after = (run / f"step-{step}" for step in (3, 4, 5))
    torch.testing.assert_close(weights(skipped), weights(before), rtol=0, atol=0)
    moments = [trainer_state(folder)["optimizer"]["state"] for folder in (before, skipped)]
    torch.testing.assert_close(*moments, rtol=0, atol=0)
    assert not torch.equal(weights(after)["cls.predictions.bias"], weights(skipped)["cls.predictions.bias"])

    assert column(run, "loss_scale") == [65536] * 3 + [32768] * 5
    assert column(run, "skipped_steps") == [0] * 3 + [1] * 5
    assert metrics(run)[3]["grad_norm"] is None
    assert column(run, "lr") == column(runs / "fp16", "lr")
    assert "step 4 overflowed, so its update was skipped" in (run / "train.log").read_text()


def test_a_scaler_does_not_hide_lasting_nan(base, tmp_path):
    case = {"output_dir": tmp_path / "out", "precision": "fp16", "max_steps": 100, "save_every": 10}
    message = start_cases(2, [base | case | {"meddle": {"lasting_nan": 3}}]).fail()
    assert "step 19: the loss or its gradient is not finite, even at a loss scale of 1" in message
    assert saved_steps(tmp_path / "out") == [10]
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "out" / "step-10").values())
