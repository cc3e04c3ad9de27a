"""What a command costs, with all the processes that it starts: time, CPU time and memory. Linux only."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Usage:
    output: str
    wall: float
    cpu: float
    memory: int  # bytes: the sum of each process's peak of resident memory
    largest: int  # the highest of those peaks

    def __str__(self) -> str:
        return f"{self.wall:.1f} s (CPU {self.cpu:.1f} s), {self.memory / 1e6:,.0f} MB"

    def over(self, other: "Usage") -> str:
        times = f"time x {self.wall / other.wall:.2f} (CPU x {self.cpu / other.cpu:.2f})"
        return f"{times}, memory {self.memory / other.memory - 1:+.1%}"


def measure(command: list[str]) -> Usage:
    """A failure ends the program."""
    peaks: dict[int, int] = {}
    ended = threading.Event()

    def watch(pid: int) -> None:  # `getrusage` knows only the largest, and counts the parent's before `exec`
        with suppress(OSError, IndexError):
            peaks[pid] = 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
            for listing in Path(f"/proc/{pid}/task").glob("*/children"):
                for child in listing.read_text().split():
                    watch(int(child))

    def keep_watching() -> None:
        while not ended.wait(0.1):
            watch(process.pid)

    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=errors)
        threading.Thread(target=keep_watching, daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        wall, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        ended.set()
        for file in (output, errors):
            file.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{output.read()}{errors.read()}")
        cpu = usage.ru_utime + usage.ru_stime
        return Usage(output.read(), wall, cpu, sum(peaks.values()), max(peaks.values(), default=0))
