import logging
import signal

import pytest
import torch
import torch.distributed as dist
from support import NO_DROPOUT, TINY, to_argv, toy_text, write_json

from data_tools.__main__ import main as data_tools
from data_tools.errors import ShardloopError
from trainer.arguments import parse_config
from trainer.distributed import connect
from trainer.pretrain import pretrain
from trainer.stopping import STOP_SIGNALS

torch.set_num_threads(1)  # as in the torchrun jobs, so that results can be compared to the bit


@pytest.fixture(autouse=True)
def _leave_the_process_as_it_was(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    monkeypatch.setattr(logging.getLogger("shardloop"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("shardloop"), "propagate", True)
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A folder with `tokenizer`, `shards` (several, with a validation split) and two tiny BERT configs."""
    root = tmp_path_factory.mktemp("toy")
    (root / "text.txt").write_text(toy_text(60, seed=0))
    assert data_tools(["tokenizer", f"{root}/text.txt", "--output_dir", f"{root}/tokenizer"]) == 0
    flags = {"tokenizer_dir": root / "tokenizer", "output_dir": root / "shards", "shard_size": 1500}
    assert data_tools(["build", f"{root}/text.txt", *to_argv(flags), "--valid_fraction", "0.15"]) == 0
    write_json(root / "dropout.json", TINY)
    write_json(root / "plain.json", TINY | NO_DROPOUT)
    return root


@pytest.fixture(scope="session")
def base(toy):
    """A short run with dropout. A step is 5 micro-batches, which 2 or 3 ranks cannot share evenly."""
    return {
        "shards_index": toy / "shards",
        "tokenizer_dir": toy / "tokenizer",
        "model_config": toy / "dropout.json",
        "global_batch_size": 14,
        "batch_size": 3,
        "max_steps": 8,
        "lr": 3e-3,
        "log_every": 1,
        "num_workers": 0,
        "device": "cpu",
        "rank_timeout": 100,
    }


@pytest.fixture
def train(base, tmp_path):
    """Runs the trainer in this process, with changes to `base`. Returns the run's folder."""

    def run(name="out", **changes):
        config = parse_config(to_argv(base | {"output_dir": tmp_path / name} | changes))
        ranks = connect(config.device, config.rank_timeout)
        try:
            pretrain(config, ranks)
        finally:
            dist.destroy_process_group()
        return config.output_dir

    return run


@pytest.fixture
def refused(train):
    """Like `train`, for a run that must be refused. Returns the message."""

    def run(name="out", **changes):
        with pytest.raises(ShardloopError) as caught:
            train(name, **changes)
        return str(caught.value)

    return run
