"""Runs under torchrun: every lesson and the minimal script in one job, each printing to a file of its own."""

import importlib
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "docs" / "lessons"))


class Killed(Exception):
    pass


def minimal(folder, name, dies_at=None):
    script = importlib.import_module("minimal_ddp")
    real = script.lines_of_step

    def lines_of_step(lines, steps_done):
        if steps_done == dies_at:
            raise Killed
        return real(lines, steps_done)

    with patch.object(script, "lines_of_step", lines_of_step), suppress(Killed):
        script.main(folder / "text.txt", folder / f"{name}.pt")


def main(folder, *lessons):
    folder, toy = Path(folder), importlib.import_module("toy")
    jobs = {name: lambda name=name: toy.show(importlib.import_module(name).lesson()) for name in lessons}
    jobs["killed"] = lambda: minimal(folder, "minimal", dies_at=28)
    jobs["continued"] = lambda: minimal(folder, "minimal")
    dist.init_process_group("gloo")
    for name, job in jobs.items():
        with (folder / f"{name}-{dist.get_rank()}.txt").open("w") as file, redirect_stdout(file):
            job()
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
