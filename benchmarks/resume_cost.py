"""Does resuming cost more late in a run? Times a start, one step and a save, from an early and a late step.

The model is tiny and Python's imports are not timed, so that nothing hides the cost of the seek.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.harness import describe_machine, flags, python, run, toy_setup

_TIMED = """
import time, transformers.models.bert.modeling_bert, trainer.pretrain
began = time.perf_counter()
trainer.pretrain.main()
print(time.perf_counter() - began)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=200_000)
    parser.add_argument("--late", type=int, default=20_000, help="the late step; the early one is 10")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder, steps = Path(name), (10, args.late)
        settings = toy_setup(folder, args.records, hidden_size=16)
        settings += flags(
            global_batch_size=16, max_steps=2 * args.late, keep_last=1, output_dir=folder / "run"
        )
        for step in steps:
            run(python("-m", "trainer.pretrain", *settings, *flags(stop_at_step=step)))
            shutil.copytree(folder / "run", folder / f"at-{step}")

        seconds: dict[int, list[float]] = {step: [] for step in steps}
        megabytes: dict[int, list[float]] = {step: [] for step in steps}
        for step in steps * args.rounds:
            shutil.rmtree(folder / "run")
            shutil.copytree(folder / f"at-{step}", folder / "run")
            output, resident = run(python("-c", _TIMED, *settings, *flags(stop_at_step=step + 1)))
            seconds[step].append(float(output.split()[-1]))
            megabytes[step].append(resident / 1e6)

    for what, unit, values in (("time", "s", seconds), ("peak memory", "MB", megabytes)):
        early, late = (median(values[step]) for step in steps)
        print(f"{what}: {early:.3f} {unit} early, {late:.3f} {unit} late, a ratio of {late / early:.3f}")
    print(f"medians of {args.rounds}, on {describe_machine()}")


if __name__ == "__main__":
    main()
