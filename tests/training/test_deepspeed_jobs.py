"""DeepSpeed as users meet it: their files and hooks, its launcher, a kill, and no compiler."""

import json
import re
import shutil
import socket
import sys
from importlib.util import find_spec

import pytest
import torch
from support import Process, column, saved_steps, start_cases, to_argv, weights, write_json

pytestmark = [
    pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed"),
    pytest.mark.timeout(600),
]

HOOKS = """
import torch

def get_ds_config(config):
    return {"zero_optimization": {"stage": %d, "cpu_offload": True}, "gradient_clipping": 0.1}

def get_optimizer(config, model, total_steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
"""


def record(run):
    return json.loads((run / "run.json").read_text())


@pytest.mark.parametrize("chosen", [{0, 3, 6}, pytest.param({1, 2, 4, 5, 7, 8, 9}, marks=pytest.mark.slow)])
def test_every_real_file_runs(chosen, real_data, base, causal_toy, tmp_path):
    files = sorted((real_data / "configs/deepspeed").glob("*.json"))
    cases = [base | {"deepspeed": file, "max_steps": 2, "output_dir": tmp_path / file.stem} for file in files]

    folder = shutil.copytree(real_data / "configs/firefly", tmp_path / "firefly")
    for file in sorted(folder.glob("*-full.json")):
        is_sft, document = "sft" in file.name, json.loads(file.read_text())
        document["model_name_or_path"] = str(causal_toy / ("bloom" if "bloom" in file.name else "qwen2"))
        document["train_file"] = str(causal_toy / ("chats.jsonl" if is_sft else "text.txt"))
        document["output_dir"] = str(tmp_path / file.stem)
        own = {
            "train_args_file": write_json(tmp_path / file.name, document),
            "output_dir": tmp_path / file.stem,
        }
        shutil.copy(folder / "ds_z3_config.json", tmp_path)
        cases.append(own | {"device": "cpu"} | ({"sft": True} if is_sft else {}))

    assert len(cases) == 10
    cases = [cases[number] for number in sorted(chosen)]
    with start_cases(2, cases) as job:
        assert job.wait(550) == 0, job.output
    for case in cases:
        assert record(case["output_dir"])["engine"] == "deepspeed"
        assert all(tensor.isfinite().all() for tensor in weights(case["output_dir"] / "final").values())


def test_hooks_give_the_settings_and_an_optimiser_whose_state_is_saved(base, train, tmp_path):
    cases = []
    for stage in (2, 3):
        (hooks := tmp_path / f"hooks{stage}.py").write_text(HOOKS % stage)
        case = base | {"hooks": hooks, "output_dir": tmp_path / f"zero{stage}"}
        cases += [case | {"stop_at_step": 3}, case]
    output = start_cases(2, cases).succeed()
    assert "from get_ds_config: max_grad_norm 0.1" in output and "that of get_optimizer" in output

    (hooks := tmp_path / "ddp.py").write_text(HOOKS.replace("get_ds_config", "_unused") % 0)
    expected = train(hooks=hooks, max_grad_norm=0.1)
    for stage in (2, 3):
        run = tmp_path / f"zero{stage}"
        assert record(run)["zero_optimization"]["stage"] == stage
        assert column(run, "lr") == [0.5, 0.5, 0.25, 0.25, 0.125, 0.125, 0.0625, 0.0625]
        torch.testing.assert_close(weights(run / "final"), weights(expected / "final"), rtol=0, atol=1e-5)


WATCH = """
import torch

def before_train(run):
    weights, run.gathered, run.kept = list(run.model.parameters()), 0, {}
    run.size = sum(p.ds_numel for p in weights)

    def count(*_):
        run.gathered = max(run.gathered, sum(p.numel() for p in weights))

    def keep(tensor):
        if not isinstance(tensor, torch.nn.Parameter):  # which DeepSpeed empties
            run.kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    for module in run.model.modules():
        module.register_forward_hook(count)
    run.model.base_model.register_forward_pre_hook(lambda *_: run.kept.clear())
    run.saving = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    run.saving.__enter__()

def on_step_end(run):
    if run.step == 3:
        run.saving.__exit__()
        print(f"held {run.gathered / run.size:.3f} and {sum(run.kept.values()) / run.size:.3f}")
"""


def test_under_zero3_no_rank_gathers_or_keeps_the_whole_model(clm, tmp_path):
    (hooks := tmp_path / "hooks.py").write_text(WATCH)
    sizes = {"num_hidden_layers": 8, "hidden_size": 128, "num_attention_heads": 2}
    moe = {"intermediate_size": 128, "num_local_experts": 4, "num_key_value_heads": 2}
    tiny_batch = {
        "batch_size": 1,
        "global_batch_size": 2,
        "max_seq_length": 4,
        "max_steps": 4,
        "stop_at_step": 3,
    }
    cases = [
        clm
        | tiny_batch
        | {"model_config": write_json(tmp_path / f"{kind}.json", sizes | more | {"model_type": kind})}
        | {"hooks": hooks, "deepspeed": "zero3", "precision": "bf16", "output_dir": tmp_path / kind}
        for kind, more in (("gpt2", {}), ("mixtral", moe))
    ]
    found = re.findall(r"held (\d.\d+) and (\d.\d+)", start_cases(2, cases).succeed())
    assert len(found) == 4
    for share_gathered, bytes_kept_a_parameter in found:  # a cast of every weight would be 2
        assert 0 < float(share_gathered) < 0.5 and 0 < float(bytes_kept_a_parameter) < 0.7


def test_a_kill_during_a_save_loses_nothing_and_its_launcher_continues_without_a_compiler(
    base, train, tmp_path
):
    case = base | {"output_dir": tmp_path / "zero", "deepspeed": "zero3", "save_every": 2, "keep_last": 1}
    assert "rank 1 died" in start_cases(2, [case | {"meddle": {"killed_gathering": 6}}]).fail()
    assert 4 in saved_steps(tmp_path / "zero") and 6 not in saved_steps(tmp_path / "zero")

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [
        *(sys.executable, "-m", "deepspeed.launcher.runner"),  # the command `deepspeed`
        "--include",
        "localhost:0,1",
        "--master_port",
        port,
    ]
    command = [*launcher, "--module", "trainer.pretrain", *to_argv(case | {"deepspeed": "zero2-offload"})]
    broken = {"CXX": "false", "TORCH_EXTENSIONS_DIR": str(tmp_path / "extensions")}
    output = Process(command, tmp_path / "log", DS_ACCELERATOR="cpu", LOCAL_SIZE="2", **broken).succeed()
    assert "DeepSpeedCPUAdam cannot be compiled" in output and record(tmp_path / "zero")["ranks"] == 2
    assert column(tmp_path / "zero", "loss") == pytest.approx(column(train(), "loss"), abs=1e-4)


def test_lasting_nan_stops_all_ranks_before_the_update(base, tmp_path):
    case = {
        "output_dir": tmp_path / "out",
        "deepspeed": "zero2",
        "save_every": 1,
        "meddle": {"lasting_nan": 3},
    }
    assert "step 3: the loss or its gradient is not finite" in start_cases(2, [base | case]).fail()
    assert saved_steps(tmp_path / "out") == [1, 2]


def test_a_zero_setting_that_deepspeed_does_not_know_is_named(base, tmp_path):
    file = write_json(tmp_path / "ds.json", {"zero_optimization": {"stage": 2, "overlap_com": True}})
    message = start_cases(1, [base | {"output_dir": tmp_path / "out", "deepspeed": file}]).fail()
    assert "ds.json: DeepSpeed refuses zero_optimization.overlap_com" in message
