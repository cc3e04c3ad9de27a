"""Ends every rank, soon and with one message, when any of them fails.

A rank that fails writes the cause to torchrun's key-value store and exits. The others are then stuck
in a collective, or get an error from it that says nothing; so a thread in each watches the store.
The first cause wins, and each node prints it once.
"""

import logging
import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch
import torch.distributed as dist

import trainer
from data_tools.errors import ShardloopError, describe_os_error, first_line
from trainer.distributed import Ranks

log = logging.getLogger("shardloop")

_BEAT = 0.5  # seconds between a rank's signs of life
_AGAIN = "the same command continues from the last checkpoint"
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc", re.IGNORECASE)
_LOST_CONTACT = re.compile(r"gloo[/\\]transport|Gloo connect|NCCL|Connection (closed|reset) by peer")
_SOURCE_LINE = re.compile(r"\[\S+:\d+\] ")  # of the C++ that raised


@contextmanager
def starting() -> Iterator[None]:
    """Guards what happens before the ranks have met, where all ranks of a node fail alike."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_exit_with_launcher, daemon=True).start()
    try:
        yield
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(20)  # the first local rank speaks for the node, and torchrun then ends this one
        log.error("%s", _explain(error, "this rank"))
        os._exit(1)


@contextmanager
def watched(ranks: Ranks) -> Iterator[None]:
    """Guards the work of ranks that have met, and parts them when it is done."""
    done = threading.Event()
    spare = ranks.store.clone()  # a connection for bad news, made while the network is known to work
    watcher = threading.Thread(target=_watch, args=(ranks.store.clone(), ranks.rank, done), daemon=True)
    if ranks.count > 1:
        watcher.start()
    try:
        yield
        ranks.sum(0)  # no rank reports success before all have succeeded
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun must not cut the message off
        _fail(spare, ranks, error)
    done.set()
    if watcher.is_alive():
        watcher.join(5)
    dist.destroy_process_group()


def _exit_with_launcher() -> None:
    """Ranks whose torchrun was killed would train on unseen, and keep the folder and the GPUs."""
    while os.getppid() == trainer._PARENT_PID:
        time.sleep(0.1)
    if os.environ.get("LOCAL_RANK") == "0":
        log.error("torchrun has died, so its ranks end too; %s", _AGAIN)
    os._exit(1)


def _watch(store: dist.Store, rank: int, done: threading.Event) -> None:
    with suppress(RuntimeError):  # without the store, the collectives' own time-out ends the run
        while not done.wait(_BEAT):
            store.add(f"beats/{rank}", 1)
            if store.check(["cause"]):
                _announce(store, store.get("cause").decode())


def _fail(store: dist.Store, ranks: Ranks, error: Exception) -> NoReturn:
    cause = _explain(error, f"rank {ranks.rank}")

    def share() -> None:
        with suppress(RuntimeError):
            mine = cause
            if _is_lost_contact(error) and (silent := _silent_ranks(store, ranks)):
                mine = f"rank {', '.join(map(str, silent))} died, froze or was cut off; {_AGAIN}"
            _announce(store, store.compare_set("cause", "", mine).decode())

    if ranks.count > 1:
        # The store may be on a node that is gone, and then its calls do not return.
        thread = threading.Thread(target=share, daemon=True)
        thread.start()
        thread.join(10)
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(5)  # the first local rank speaks for the node, if it knows as much
            if _is_lost_contact(error):
                os._exit(1)
    log.error("%s", cause)
    os._exit(1)  # not sys.exit: tearing down a broken process group can hang


def _silent_ranks(store: dist.Store, ranks: Ranks) -> list[int]:
    others = [rank for rank in range(ranks.count) if rank != ranks.rank]
    before = {rank: store.add(f"beats/{rank}", 0) for rank in others}
    time.sleep(5 * _BEAT)
    return [rank for rank in others if store.add(f"beats/{rank}", 0) == before[rank]]


def _announce(store: dist.Store, cause: str) -> NoReturn:
    node = os.environ.get("GROUP_RANK", "0")
    if store.add(f"speaker/{node}", 1) == 1:
        log.error("%s", cause)
        store.set(f"spoken/{node}", "")
    else:
        store.wait([f"spoken/{node}"])  # the first exit makes torchrun end the node's other ranks
    os._exit(1)


def _is_lost_contact(error: Exception) -> bool:
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and bool(_LOST_CONTACT.search(str(error)))
    )


def _explain(error: Exception, who: str) -> str:
    if isinstance(error, ShardloopError):
        return str(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return (
            f"{who} ran out of memory; lower --batch_size (at the same --global_batch_size, which a "
            "continued run keeps by itself), or start a new run with a lower --max_seq_length or a "
            "smaller model"
        )
    if isinstance(error, OSError):
        return describe_os_error(error)
    if "DataLoader worker" in str(error):
        return (
            f"a loader worker of {who} died ({first_line(error).strip()}); if memory ran short, lower "
            f"--num_workers; {_AGAIN}"
        )
    if _is_lost_contact(error):
        return (
            f"{who} lost contact with the others, or waited longer than --rank_timeout for them "
            f"({_SOURCE_LINE.sub('', first_line(error))[:120]}); {_AGAIN}"
        )
    return f"{who} failed unexpectedly:\n{''.join(traceback.format_exception(error))}"
