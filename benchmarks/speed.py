"""The trainer beside a plain padded loop: the default model and batch, on the same sequences.

Each runs in a process of its own, turn about, so that a noisy machine treats both alike.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.harness import describe_machine, flags, python, read_metrics, run, tokens_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a file with a record a line")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--steps", type=int, default=3, help="that are timed, after --warmup (default: 3)")
    parser.add_argument("--warmup", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if min(args.steps, args.warmup, args.rounds) < 1:
        parser.error("--steps, --warmup and --rounds must be 1 or more")

    with tempfile.TemporaryDirectory() as folder:
        shards, out = Path(folder, "shards"), Path(folder, "run")
        building = flags(tokenizer_dir=args.tokenizer, output_dir=shards, documents="line")
        run(python("-m", "data_tools", "build", args.text, *building))
        both = flags(shards_index=shards, max_steps=args.warmup + args.steps)
        own = flags(tokenizer_dir=args.tokenizer, output_dir=out, log_every=1)

        print("round | trainer tokens/s | plain tokens/s | trainer MB | plain MB")
        speeds, memories = [], []
        for number in range(1, args.rounds + 1):
            shutil.rmtree(out, ignore_errors=True)
            _, our_resident = run(python("-m", "trainer.pretrain", *both, *own))
            output, plain_resident = run(
                python("-m", "benchmarks.plain_loop", *both, *flags(model_config=out / "final"))
            )
            ours = read_metrics(out)
            plain = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
            if ours[args.warmup]["tokens"] != plain[args.warmup]["tokens"]:
                parser.exit(1, "error: the two read different sequences; use a longer text\n")

            on_gpu = plain[-1]["peak_memory_mb"] is not None
            our_memory = ours[-1]["peak_memory_mb"] if on_gpu else our_resident / 1e6
            plain_memory = plain[-1]["peak_memory_mb"] if on_gpu else plain_resident / 1e6
            our_speed, plain_speed = (tokens_per_second(lines, args.warmup) for lines in (ours, plain))
            speeds.append(our_speed / plain_speed)
            memories.append(our_memory / plain_memory)
            row = (our_speed, plain_speed, our_memory, plain_memory)
            print(number, *(f"{value:,.0f}" for value in row), sep=" | ", flush=True)

    print(f"speed: {median(speeds):.2f} times the plain loop's ({min(speeds):.2f} to {max(speeds):.2f})")
    print(f"peak memory: {median(memories):.2f} of its ({min(memories):.2f} to {max(memories):.2f})")
    print(f"on {'a GPU, with ' if on_gpu else ''}{describe_machine()}")


if __name__ == "__main__":
    main()
