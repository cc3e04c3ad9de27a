"""What does not fit is refused with one message, and under torchrun no rank is left waiting."""

import shutil

import pytest
import torch
from support import masked_records, start, toy_text, write_shard

from data_tools.__main__ import main as data_tools


@pytest.fixture
def shards(toy, tmp_path):
    return shutil.copytree(toy / "shards", tmp_path / "shards")


def missing_shard(shards):
    (shard := min(shards.glob("*.jsonl"))).unlink()
    return {}, f"{shard} is missing"


def longer_shard(shards):
    with (shard := max(shards.glob("*.jsonl"))).open("a") as file:
        file.write('{"input_ids":[7]}\n')
    return {}, f"{shard} has changed"


def one_changed_record(shards):
    """At the same size, so that only the rank that reads it can tell."""
    shard = max(shards.glob("*.jsonl"))
    start, bracket, rest = shard.read_text().partition("[")
    shard.write_text(start + bracket + ("2" if rest[0] == "1" else "1") + rest[1:])
    return {"num_workers": 1}, f"{shard}:1: the shard or its table has changed"


def empty_corpus(shards):
    return {"shards_index": write_shard(shards.parent / "empty.jsonl", [])}, "no tokens"


def other_tokenizer(shards):
    (text := shards.parent / "other.txt").write_text(toy_text(60, seed=0).replace("fox", "owl"))
    assert data_tools(["tokenizer", str(text), "--output_dir", str(shards.parent / "other")]) == 0
    return {
        "tokenizer_dir": shards.parent / "other"
    }, f"is not the one that {shards / 'index.json'} was built"


def id_beyond_the_vocabulary(shards):
    path = write_shard(shards.parent / "own.jsonl", [{"input_ids": [5, 6]}, {"input_ids": [5, 70000]}])
    return {"shards_index": path}, f"{path}:2: token id 70000 is beyond the vocabulary"


def bad_flag(shards):
    return {"batch_size": 0}, "--batch_size: must be a whole number, 1 or more"


@pytest.mark.parametrize(
    "fault",
    [
        missing_shard,
        longer_shard,
        one_changed_record,
        empty_corpus,
        other_tokenizer,
        id_beyond_the_vocabulary,
        bad_flag,
    ],
)
def test_two_ranks_end_with_one_message(base, shards, tmp_path, fault):
    changes, cause = fault(shards)
    assert cause in start(2, base | {"shards_index": shards, "output_dir": tmp_path / "out"} | changes).fail()


def test_without_torchrun_the_message_is_all_that_is_printed(base, tmp_path):
    job = start(0, base | {"output_dir": tmp_path / "out", "shards_index": tmp_path / "nowhere"})
    assert job.fail() == job.output.strip()


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": [5, 6], "mlm_labels": [-100, 70000]}, "own.jsonl:2: token id 70000"),
        ({"input_ids": [5, 6], "token_type_ids": [0, 2]}, "own.jsonl:2: token type 2"),
    ],
)
@pytest.mark.parametrize("flag", ["shards_index", "eval_index"])
def test_what_is_beyond_an_embedding_is_refused_before_training(refused, tmp_path, flag, record, cause):
    path = write_shard(tmp_path / "own.jsonl", [*masked_records([(4, 1)]), record])
    assert cause in refused(**{flag: path})
    assert not (tmp_path / "out" / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"max_seq_length": 25}, "more than the model's 24 positions"),
        ({"max_seq_length": 2}, "leaves no room"),
        ({"show_step": 9}, "the run has steps 1 to 8"),
        ({"output_dir": __file__}, "is a file"),
    ],
)
def test_settings_that_do_not_fit_are_refused(refused, changes, cause):
    assert cause in refused(**changes)


def test_validation_without_data_is_refused(refused, toy):
    assert "--eval_every needs data" in refused(shards_index=toy / "shards" / "valid", eval_every=2)


def test_a_gpu_that_is_not_there_is_refused(refused):
    assert "--device cpu" in refused(device=f"cuda:{torch.cuda.device_count()}")
