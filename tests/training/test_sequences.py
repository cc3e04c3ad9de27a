"""How a record becomes labelled sequences."""

from dataclasses import astuple

import numpy as np
import pytest
from support import masked_records, numbered_index, write_shard
from transformers import AutoTokenizer

from data_tools.cache import open_index
from data_tools.index import Shard, load_index
from trainer.data.masking import Masker
from trainer.data.reader import MaskedReader


@pytest.fixture(scope="module")
def index(toy):
    return load_index(toy / "shards")


def originals(sequence):
    return np.where(sequence.labels == -100, sequence.input_ids, sequence.labels).tolist()


def test_masking_is_15_percent_and_80_10_10(index):
    info = index.tokenizer
    ids = np.random.default_rng(0).integers(5, info.size, 400_000)
    inputs, labels = Masker(info, 0.15)(ids, ("test",))
    chosen = labels != -100
    masked, kept = inputs[chosen] == info.special_ids["mask"], inputs[chosen] == ids[chosen]
    assert chosen.mean() == pytest.approx(0.15, abs=0.003)
    assert (masked.mean(), kept.mean()) == pytest.approx((0.8, 0.1), abs=0.006)
    assert (labels[chosen] == ids[chosen]).all() and (inputs[~chosen] == ids[~chosen]).all()
    assert set(inputs[chosen][~masked & ~kept].tolist()) == set(range(5, info.size))


def test_special_tokens_are_never_masked(index):
    ids = np.tile(index.tokenizer.all_special_ids, 100)
    inputs, labels = Masker(index.tokenizer, 1.0)(ids, ("test",))
    assert (inputs == ids).all() and (labels == -100).all()


def test_a_sequence_is_framed_as_the_tokenizer_would_frame_its_text(toy, index):
    tokenizer = AutoTokenizer.from_pretrained(toy / "tokenizer")
    expected = tokenizer((toy / "text.txt").read_text().splitlines())["input_ids"]
    reader = MaskedReader(index, index.tokenizer, 512, 0.5, seed=0)
    for record in range(index.records):
        assert originals(reader.read(record, 0, epoch=1)) in expected


def test_a_long_record_is_cut_into_even_framed_pieces_and_loses_nothing(index):
    reader = MaskedReader(index, index.tokenizer, 9, 0.5, seed=0)
    for record, count in enumerate(reader.pieces(index.lengths(0, index.records))):
        pieces = [originals(reader.read(record, piece, 1)) for piece in range(count)]
        shard, row = index.locate(record)
        assert [id_ for piece in pieces for id_ in piece[1:-1]] == shard.record(row)["input_ids"].tolist()
        assert {(piece[0], piece[-1]) for piece in pieces} == {(2, 3)}
        assert max(map(len, pieces)) <= min(9, min(map(len, pieces)) + 1)


def test_masks_follow_the_seed_and_the_epoch_and_nothing_else(index):
    def masks(seed, epoch, records):
        reader = MaskedReader(index, index.tokenizer, 512, 0.3, seed)
        return {record: reader.read(record, 0, epoch).labels.tolist() for record in records}

    forwards = range(index.records)
    assert masks(1, 1, forwards) == masks(1, 1, reversed(forwards))
    assert masks(1, 2, forwards) != masks(1, 1, forwards) != masks(2, 1, forwards)


def test_ready_made_masks_are_used_as_they_are_without_their_padding(index, tmp_path):
    (record,) = masked_records([(9, 3)])
    padded = {name: [*values, 0, 0] for name, values in record.items()} | {"attention_mask": [1] * 9 + [0, 0]}
    own = open_index(write_shard(tmp_path / "own.jsonl", [padded]), tmp_path / "cache")
    sequence = MaskedReader(own, index.tokenizer, 512, 0.9, seed=0).read(0, 0, epoch=5)
    assert [array.tolist() for array in astuple(sequence)[:3]] == list(record.values())


def test_a_huge_record_is_parsed_once_and_not_for_each_of_its_sequences(tmp_path, monkeypatch):
    reader, parsed = MaskedReader(numbered_index(tmp_path, [[900, 900]]), None, 10, 0.15, 0), []
    parse = Shard.record
    monkeypatch.setattr(Shard, "record", lambda shard, row: parsed.append(row) or parse(shard, row))
    firsts = [reader.read(record, piece, 1).input_ids[0] for piece in range(90) for record in (0, 1)]
    assert firsts[-2:] == [890, 1890] and parsed == [0, 1]
