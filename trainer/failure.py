"""Ends every rank, soon and with one message, when any of them fails.

A rank that fails writes the cause to torchrun's key-value store and exits. The others are then stuck
in a collective, or get an error from it that says nothing; so a thread in each watches the store,
and the other ranks' pulse. The first cause wins, and each node prints it once.
"""

import logging
import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch
import torch.distributed as dist

import trainer
from data_tools.errors import ShardloopError, describe_os_error, first_line
from trainer.distributed import Ranks
from trainer.liveness import BEAT, Pulse, silent_ranks

log = logging.getLogger("shardloop")

_AGAIN = "the same command continues from the last checkpoint"
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc", re.IGNORECASE)
_LOST_CONTACT = re.compile(r"gloo[/\\]transport|Gloo connect|NCCL|Connection (closed|reset) by peer")
_SOURCE_LINE = re.compile(r"\[\S+:\d+\] ")  # of the C++ that raised
_ending = threading.Lock()  # taken for good by the thread that has the last word


@contextmanager
def starting() -> Iterator[None]:
    """Guards what happens before the ranks have met, where all ranks of a node fail alike."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        _in_background(_exit_with_launcher)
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
    watcher = None
    try:
        if ranks.count > 1:
            watcher = _in_background(_watch, ranks.store.clone(), Pulse(ranks), done)
        yield
        ranks.sum(0)  # no rank reports success before all have succeeded
        done.set()
        ranks.sum(0)  # and none leaves while another would take it for dead
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun must not cut the message off
        _fail(spare, ranks, error)
    if watcher:
        watcher.join(5)
    dist.destroy_process_group()


def _in_background(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _exit_with_launcher() -> None:
    """Ranks whose torchrun was killed would train on unseen, and keep the folder and the GPUs."""
    while os.getppid() == trainer._PARENT_PID:
        time.sleep(0.1)
    if os.environ.get("LOCAL_RANK") == "0":
        log.error("torchrun has died, so its ranks end too; %s", _AGAIN)
    os._exit(1)


def _watch(store: dist.Store, pulse: Pulse, done: threading.Event) -> None:
    # The store may be on a node that is gone. Then its calls fail or never return, so a thread makes them.
    unanswered = 0

    def listen() -> None:
        nonlocal unanswered
        with suppress(RuntimeError):
            while not done.wait(BEAT):
                if (gone := pulse.beat(store)) and not done.is_set():
                    store.compare_set("cause", "", _name_the_lost(gone))
                if store.check(["cause"]):
                    _announce(store, store.get("cause").decode())
                unanswered = 0

    listener = _in_background(listen)
    while not done.wait(BEAT):
        unanswered += 1
        if unanswered > pulse.patience + 10:
            _end_alone(f"rank {pulse.ranks.rank} lost contact with the head node; {_AGAIN}", all_know=True)
    listener.join()


def _fail(store: dist.Store, ranks: Ranks, error: Exception) -> NoReturn:
    cause = _explain(error, f"rank {ranks.rank}")

    def share() -> None:
        with suppress(RuntimeError):
            silent = silent_ranks(store, ranks) if _is_lost_contact(error) else []
            first = store.compare_set("cause", "", _name_the_lost(silent) if silent else cause)
            _announce(store, first.decode())

    if ranks.count > 1:
        _in_background(share).join(10)
    _end_alone(cause, all_know=_is_lost_contact(error))


def _name_the_lost(ranks: list[int]) -> str:
    return f"rank {', '.join(map(str, ranks))} died, froze or was cut off; {_AGAIN}"


def _end_alone(cause: str, all_know: bool) -> NoReturn:
    """Without the store. What every rank of the node knows is left to its first rank to say."""
    _ending.acquire()
    if all_know and os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(5)
    else:
        log.error("%s", cause)
    os._exit(1)  # not sys.exit: tearing down a broken process group can hang


def _announce(store: dist.Store, cause: str) -> NoReturn:
    node = os.environ.get("GROUP_RANK", "0")
    if store.add(f"speaker/{node}", 1) == 1:
        _ending.acquire()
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
    if "NCCL error" in str(error):  # which tells of a bad set-up too, and only in its last lines
        return f"{who}: {' '.join(str(error).split())[-600:]}; set NCCL_DEBUG=WARN to learn more"
    if _is_lost_contact(error):
        return (
            f"{who} lost contact with the others, or waited longer than --rank_timeout for them "
            f"({_SOURCE_LINE.sub('', first_line(error))[:120]}); {_AGAIN}"
        )
    return f"{who} failed unexpectedly:\n{''.join(traceback.format_exception(error))}"
