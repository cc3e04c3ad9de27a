"""The packed layout beside the padded one, where there is no padding to save: full sequences of a causal LM.

What differs then is the output head, which the packed layout runs in chunks. The exit status is 1
unless it takes at most 60% of the padded layout's memory, at 95% or more of its speed.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import describe_machine, flags, python, read_metrics, run, spread, tokens_per_second


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--steps", type=int, default=2, help="that are timed, after one that is not")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        model, out, name = Path(folder, "model"), Path(folder, "run"), "distilbert/distilgpt2"
        no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
        AutoModelForCausalLM.from_pretrained(name, **no_dropout).save_pretrained(model)
        AutoTokenizer.from_pretrained(name).save_pretrained(model)
        settings = flags(task="clm", model_name_or_path=model, train_file=args.text, output_dir=out)
        settings += flags(batch_size=8, grad_accum=1, max_seq_length=1024, max_steps=1 + args.steps)

        print("round | layout | tokens/s | peak MB | last loss")
        speeds, memories = [], []
        for number in range(1, args.rounds + 1):
            measured = []
            for layout in ("packed", "padded"):
                shutil.rmtree(out, ignore_errors=True)
                run(python("-m", "trainer.pretrain", *settings, *flags(layout=layout, log_every=1)))
                last = (lines := read_metrics(out))[-1]
                speed, memory = tokens_per_second(lines, 1), last["peak_memory_mb"]
                print(f"{number} | {layout} | {speed:,.0f} | {memory:,.0f} | {last['loss']:.5f}", flush=True)
                measured.append((speed, memory))
            speeds.append(measured[0][0] / measured[1][0])
            memories.append(measured[0][1] / measured[1][1])

    for what, ratios in (("speed", speeds), ("peak memory", memories)):
        print(f"{what}: {spread(ratios, '.2f')} of the padded layout's")
    print(f"on {describe_machine()}")
    return 0 if median(memories) <= 0.6 and median(speeds) >= 0.95 else 1


if __name__ == "__main__":
    sys.exit(main())
