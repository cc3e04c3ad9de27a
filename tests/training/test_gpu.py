"""The CUDA paths against the same references as the CPU's: `launch/test.sh -m gpu`."""

import json
import shutil
from importlib.util import find_spec

import pytest
import reference
import torch
from support import column, start, start_cases, weights, write_json

from trainer.model import head, kernels
from trainer.model.objective import Packed

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
LENGTHS = (1, 7, 7, 33, 130)


def needs_ampere():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU with bf16 and FlashAttention")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("kernel", "dtype", "tolerance"),
    [
        ("dense", torch.float32, 1e-5),
        ("dense", torch.float16, 3e-3),
        ("jagged", torch.float16, 3e-3),
        ("jagged", torch.bfloat16, 2e-2),
    ],
)
def test_a_kernel_and_its_gradients_equal_attention_by_its_formula(kernel, dtype, tolerance, causal):
    if kernel == "jagged":
        needs_ampere()
    torch.manual_seed(0)
    *inputs, upstream = (torch.randn(sum(LENGTHS), 4, 64, device="cuda").to(dtype) for _ in range(4))

    def results(function, dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        return dict(
            enumerate(t.double() for t in (output, *torch.autograd.grad(output, leaves, upstream.to(dtype))))
        )

    where = (kernels.Boundaries(LENGTHS, upstream.device), kernels.Pattern(causal, None, 0.125, 0.0))
    actual = results(lambda *qkv: getattr(kernels, kernel)(*qkv, *where), dtype)
    expected = results(lambda *qkv: reference.attention(*qkv, LENGTHS, causal, None, 0.125), torch.float64)
    assert reference.relative_error(actual, expected) < tolerance


def test_the_flash_kernel_drops_the_same_weights_forwards_and_backwards():
    """The output is linear in the values, so <output, g> = <values, their gradient> for one dropout mask."""
    needs_ampere()
    torch.manual_seed(0)
    query, key, value = (torch.randn(sum(LENGTHS), 4, 64, device="cuda", dtype=torch.half) for _ in range(3))
    where = (kernels.Boundaries(LENGTHS, query.device), kernels.Pattern(False, None, None, 0.5))
    output = kernels.jagged(query, key, value.requires_grad_(), *where)
    (gradient,) = torch.autograd.grad(output, value, output.detach())
    assert (value.float() * gradient).sum().item() == pytest.approx(
        output.float().square().sum().item(), rel=1e-2
    )


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 3e-3), ("bf16", 2e-2)])
def test_a_gpu_follows_the_cpus_curve(train, toy, layout, precision, tolerance):
    if precision == "bf16":
        needs_ampere()
    plain = {"model_config": toy / "plain.json", "mlm_probability": 0.6}
    run = train("gpu", **plain, device="cuda", layout=layout, precision=precision, num_workers=2)
    on_cpu = train("cpu", **plain)
    for key in ("loss", "eval_loss"):
        assert column(run, key) == pytest.approx(column(on_cpu, key), rel=tolerance)


def test_the_defaults_on_a_gpu_are_half_precision_and_packed_and_a_resume_keeps_the_curve(train):
    train(device="auto", stop_at_step=3)
    run, unbroken = train(device="auto"), train("unbroken", device="auto")
    settings = json.loads((run / "run.json").read_text())["settings"]
    assert (settings["device"], settings["layout"]) == ("cuda", "packed")
    assert settings["precision"] in ("bf16", "fp16")
    assert column(run, "loss") == pytest.approx(column(unbroken, "loss"), rel=1e-3)
    assert {tensor.dtype for tensor in weights(run / "final").values()} == {torch.float32}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 5e-3), ("bf16", 2e-2)])
@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("gpt2", {"freeze_body": True}),
        ("llama", {"lora_rank": 2, "gradient_checkpointing": True}),
        ("qwen2", {}),
        ("mixtral", {}),
        ("bloom", {}),
    ],
)
def test_tuning_on_a_gpu_follows_the_cpus_curve(
    train, chat, causal_toy, tmp_path, monkeypatch, kind, change, precision, tolerance
):
    if precision == "bf16":
        needs_ampere()
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 3000)  # several chunks
    model = shutil.copytree(causal_toy / kind, tmp_path / kind)
    stored = json.loads((model / "config.json").read_text())
    write_json(model / "config.json", stored | {key: 0.0 for key in stored if "drop" in key})
    settings = chat | change | {"model_name_or_path": model}
    run = train("gpu", **settings | {"device": "cuda", "precision": precision})
    on_cpu = train("cpu", **settings)
    for key in ("loss", "eval_loss", "balance_loss"):
        assert column(run, key) == pytest.approx(column(on_cpu, key), rel=tolerance)
    layouts = [json.loads((at / "run.json").read_text())["settings"]["layout"] for at in (run, on_cpu)]
    assert layouts[0] == layouts[1]


def test_two_gpus_over_nccl_give_the_curve_of_one(base, train, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    cuda = {"device": "cuda", "precision": "fp32"}
    start(2, base | cuda | {"output_dir": tmp_path / "two"}).succeed()
    assert column(tmp_path / "two", "loss") == pytest.approx(column(train(**cuda), "loss"), abs=1e-4)


@pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")
@pytest.mark.parametrize("preset", ["zero1", "zero2", "zero2-offload", "zero3", "zero3-offload"])
def test_deepspeed_on_a_gpu_follows_ddp_across_a_resume(base, toy, train, tmp_path, preset):
    needs_ampere()
    plain = {"model_config": toy / "plain.json", "mlm_probability": 0.6}
    tolerances = {"fp32": 1e-4, "fp16": 3e-3, "bf16": 2e-2}
    cases = [
        base
        | plain
        | {"device": "cuda", "deepspeed": preset, "precision": name, "output_dir": tmp_path / name}
        for name in tolerances
    ]
    start_cases(1, [case | {"stop_at_step": 3} for case in cases] + cases).succeed()
    on_cpu = train(**plain)
    for name, tolerance in tolerances.items():
        for key in ("loss", "grad_norm", "eval_loss"):
            assert column(tmp_path / name, key) == pytest.approx(column(on_cpu, key), rel=tolerance)


@pytest.mark.parametrize("change", [{"compile": True}, {"optimizer": "muon"}])
def test_compiling_and_muon_on_a_gpu_follow_the_cpus_curve(base, toy, train, tmp_path, change):
    needs_ampere()
    plain = {"model_config": toy / "plain.json", "mlm_probability": 0.6} | change
    settings = base | plain | {"device": "cuda", "output_dir": tmp_path / "gpu"}
    output = start(0, settings, TORCH_LOGS="recompiles").succeed()
    assert "Recompiling" not in output.partition("\nmodel ")[2] and "note:" not in output, output
    on_cpu = train(**plain | {"compile": None})
    for key in ("loss", "eval_loss"):
        assert column(tmp_path / "gpu", key) == pytest.approx(column(on_cpu, key), rel=2e-2)


@pytest.mark.parametrize("job", ["base", "clm", "chat"])
def test_the_host_never_waits_for_the_gpu_within_a_micro_batch(request, train, monkeypatch, job):
    needs_ampere()
    real, watched = Packed.losses, []

    def losses(objective, batch, balanced):
        watched.append(batch.dropout_seed)
        torch.cuda.set_sync_debug_mode("error" if batch.dropout_seed else "default")  # the probe may wait
        try:
            return real(objective, batch, balanced)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Packed, "losses", losses)
    train(**request.getfixturevalue(job) | {"device": "cuda"})
    assert any(watched)
