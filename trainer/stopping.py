"""Stopping on request. A signal or a limit only sets a flag; the ranks agree on it after each step.

A rank that stopped by itself would leave the others waiting in a collective.
"""

import logging
import signal
import time

from trainer.run import Run

log = logging.getLogger("shardloop")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


def stop_on_signals(run: Run) -> None:
    """Holds until the process ends, since Slurm and torchrun may each send the signal."""
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, frame: run.stop(signal.Signals(number).name))


def steps_left(run: Run) -> range:
    last = min(run.config.max_steps, run.config.stop_at_step or run.config.max_steps)
    if run.step >= last and not run.finished:
        log.info("step %d is done already; raise or drop --stop_at_step to continue", last)
    return range(run.step + 1, last + 1)


def agree_to_stop(run: Run) -> bool:
    config = run.config
    if run.step == config.stop_at_step:
        run.stop("--stop_at_step")
    if config.time_limit and time.monotonic() - run.started >= config.time_limit:
        run.stop("--time_limit")
    (votes,) = run.ranks.sum(run.stop_reason is not None)
    if votes and not run.finished:
        reason = next(filter(None, run.ranks.gather(run.stop_reason)))
        log.info("stopping after step %d, on %s; run again to continue", run.step, reason)
    return votes > 0
