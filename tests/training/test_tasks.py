"""Every task keeps the loop's promises: one update on any rank count, and exact resume."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import assert_same_run, column, run_here, start_cases, weights
from transformers import AutoModelForCausalLM

NAMES = ["stream", "isolated", "frozen", "chat", "lora", "moe", "bloom"]


@pytest.fixture(scope="module")
def cases(clm, chat, causal_toy):
    stored = {
        "model_config": None,
        "tokenizer_dir": None,
        "shards_index": None,
        "train_file": causal_toy / "text.txt",
    }
    return {
        "stream": clm | {"stride": 11},
        "isolated": clm | {"isolate_documents": True, "gradient_checkpointing": True},
        "frozen": clm | stored | {"model_name_or_path": causal_toy / "gpt2", "freeze_body": True},
        "chat": chat,
        "lora": chat | {"lora_rank": 2, "lora_dropout": 0.1, "gradient_checkpointing": True},
        "moe": chat | {"model_name_or_path": causal_toy / "mixtral"},
        "bloom": chat | {"model_name_or_path": causal_toy / "bloom"},
    }


@pytest.fixture(scope="module")
def runs(cases, tmp_path_factory):
    """`NAME-1` and `NAME-3` on so many ranks, and `NAME-broken`, which is stopped twice on three."""
    root, listed = tmp_path_factory.mktemp("tasks"), []
    for name, case in cases.items():
        listed.append(case | {"output_dir": root / f"{name}-3"})
        listed += [case | {"output_dir": root / f"{name}-broken", "stop_at_step": k} for k in (2, 5, None)]
    with start_cases(3, listed) as job:
        for name, case in cases.items():
            run_here(case | {"output_dir": root / f"{name}-1"})
        job.succeed()
    return root


@pytest.mark.parametrize("name", NAMES)
def test_three_ranks_give_the_curve_of_one(runs, name):
    for key in ("loss", "grad_norm", "eval_loss", "balance_loss", "labels"):
        assert column(runs / f"{name}-3", key) == pytest.approx(column(runs / f"{name}-1", key), abs=1e-4)
    losses = column(runs / f"{name}-1", "loss")
    assert len(losses) == 8 and losses[-1] < losses[0]


@pytest.mark.parametrize("name", NAMES)
def test_a_stopped_run_continues_to_the_bit(runs, name):
    assert_same_run(runs / f"{name}-broken", runs / f"{name}-3")


def test_validation_reports_perplexity_and_never_strides(runs, clm, train):
    (line,) = (json.loads(text) for text in (runs / "stream-1/metrics.jsonl").open() if "eval_loss" in text)
    assert line["perplexity"] == pytest.approx(torch.tensor(line["eval_loss"]).exp().item())
    untrained = clm | {"max_steps": 1, "warmup_steps": 1}
    assert column(train("a", **untrained, stride=3), "eval_loss") == column(
        train("b", **untrained), "eval_loss"
    )


def test_an_moes_balance_loss_is_logged_apart_and_does_not_grow_with_accumulation(runs, cases, train):
    whole = train(**cases["moe"] | {"batch_size": 14, "max_steps": 1})
    assert column(runs / "moe-1", "balance_loss")[0] == pytest.approx(
        column(whole, "balance_loss")[0], rel=0.05
    )
    assert column(runs / "chat-1", "balance_loss") == []


def test_a_frozen_body_is_unchanged_to_the_bit_and_stage_two_trains_it(runs, cases, causal_toy, train):
    def changed(before, after):
        return {
            name for name, value in weights(before).items() if not torch.equal(value, weights(after)[name])
        }

    first = runs / "frozen-3" / "final"
    assert changed(causal_toy / "gpt2", first) == {"transformer.wte.weight", "transformer.wpe.weight"}
    second = train(**cases["frozen"] | {"model_name_or_path": first, "freeze_body": None})
    assert changed(first, second / "final") == weights(first).keys()


def test_a_lora_checkpoint_is_an_adapter_for_peft_and_final_is_it_merged(runs, causal_toy):
    from peft import PeftModel

    step, ids = runs / "lora-3" / "step-8", torch.arange(5, 25)[None]
    assert not (step / "model.safetensors").exists()
    assert all("lora_" in name for name in load_file(step / "adapter_model.safetensors"))
    start = AutoModelForCausalLM.from_pretrained(causal_toy / "llama")
    before = start(ids).logits
    adapted = PeftModel.from_pretrained(start, step)(ids).logits
    merged, report = AutoModelForCausalLM.from_pretrained(runs / "lora-3" / "final", output_loading_info=True)
    assert not any(report.values()) and not list((runs / "lora-3" / "final").glob("adapter*"))
    torch.testing.assert_close(merged(ids).logits, adapted, atol=1e-5, rtol=0)
    assert (adapted - before).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("stream", {"stride": 12}, "--stride was 11 and is 12"),
        ("isolated", {"isolate_documents": None}, "--isolate_documents"),
        ("frozen", {"freeze_body": None}, "--freeze_body"),
        ("lora", {"lora_rank": 4}, "--lora_rank was 2 and is 4"),
        ("chat", {"chat_format": "zephyr"}, "the data"),
    ],
)
def test_a_changed_task_is_refused_by_name(runs, cases, refused, name, change, named):
    assert named in refused(**cases[name] | change, resume_from=runs / f"{name}-1")
