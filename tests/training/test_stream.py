"""The public dataset, in a plain DataLoader."""

import pytest
from support import numbered_index, write_shard
from torch.utils.data import DataLoader

from trainer import JsonlShardDataset, StreamConfig, collate_dynamic_padding

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def index(tmp_path):
    return numbered_index(tmp_path, [[3] * 3, [5] * 11, [2] * 87]).path


def loader_of(index, batch_size=4, config=None, **options):
    dataset = JsonlShardDataset(StreamConfig(index, **config or {}))
    return DataLoader(dataset, batch_size, collate_fn=collate_dynamic_padding, **options)


def records(batches):
    return [id_ // 1000 for batch in batches for id_ in batch["input_ids"][:, 0].tolist()]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 3},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
    ids=str,
)
def test_each_pass_has_every_record_once_in_a_new_order(index, options):
    loader = loader_of(index, **options)
    passes = [records(loader) for _ in range(3)]
    assert all(sorted(seen) == list(range(101)) for seen in passes)
    assert len(set(map(tuple, passes))) == 3


def test_a_pass_that_is_left_early_does_not_put_the_workers_out_of_step(index):
    loader = loader_of(index, num_workers=3)
    next(iter(loader))
    assert sorted(records(loader)) == list(range(101))


@pytest.mark.parametrize(("ranks", "workers"), [(2, 0), (3, 2), (8, 1), (120, 0)])
def test_ranks_get_equally_many_batches_and_repeat_only_a_few_records(index, monkeypatch, ranks, workers):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    shares = []
    for rank in range(ranks):
        monkeypatch.setenv("RANK", str(rank))
        loader = loader_of(index, num_workers=workers)
        shares.append(list(loader))
        assert len(records(shares[-1])) == len(loader.dataset)
    seen = [record for share in shares for record in records(share)]
    assert len({len(share) for share in shares}) == 1
    assert set(seen) == set(range(101)) and len(seen) < 101 + ranks


def test_without_shuffling_records_come_in_file_order_and_repeat(index):
    config = {"shuffle_shards": False, "shuffle_records_buffer": 0, "repeat": 2}
    assert records(loader_of(index, config=config)) == [*range(101), *range(101)]


def test_set_epoch_returns_to_a_pass(index):
    loader = loader_of(index)
    _, second = records(loader), records(loader)
    loader.dataset.set_epoch(1)
    assert records(loader) == second


def test_built_shards_are_framed_and_masked_without_a_tokenizer(toy):
    (batch,) = loader_of(toy / "shards", batch_size=1000)
    assert set(batch) == {"input_ids", "attention_mask", "token_type_ids", "mlm_labels"}
    assert (batch["input_ids"][:, 0] == 2).all()
    assert 0.1 < (batch["mlm_labels"] != -100).sum() / batch["attention_mask"].sum() < 0.2


def test_own_records_are_masked_given_a_tokenizer_and_warned_about_without(toy, tmp_path):
    shard = write_shard(tmp_path / "own.jsonl", [{"input_ids": [7] * 600}])
    (batch,) = loader_of(shard, config={"tokenizer_dir": toy / "tokenizer"})
    assert batch["input_ids"].shape == (1, 600) and set(batch["mlm_labels"][0].tolist()) == {-100, 7}
    with pytest.warns(UserWarning, match="get no labels"):
        loader_of(shard)


def test_collation_pads_to_the_longest_of_the_batch():
    items = [
        {"input_ids": [5, 6, 7], "mlm_labels": [-100, 9, -100], "token_type_ids": [0, 1, 1]},
        {"input_ids": [8]},
    ]
    assert {name: rows.tolist() for name, rows in collate_dynamic_padding(items, pad_token_id=1).items()} == {
        "input_ids": [[5, 6, 7], [8, 1, 1]],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
        "token_type_ids": [[0, 1, 1], [0, 0, 0]],
        "mlm_labels": [[-100, 9, -100], [-100, -100, -100]],
    }
