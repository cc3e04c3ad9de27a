"""The baseline of speed.py: the model's own forward on dynamically padded rows, and stock AdamW.

It reads the same sequences with the same masks as the trainer, and prints a JSON line for each step.
"""

import argparse
import json
import time
from itertools import islice

import torch
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForMaskedLM

from trainer import JsonlShardDataset, StreamConfig, collate_dynamic_padding

BATCH_SIZE, ACCUMULATION = 32, 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards_index", required=True)
    parser.add_argument("--model_config", required=True, help="a folder with a config.json")
    parser.add_argument("--max_steps", type=int, required=True)
    args = parser.parse_args()

    gpu = torch.cuda.is_available()
    device = torch.device("cuda" if gpu else "cpu")
    half = torch.bfloat16 if gpu and torch.cuda.is_bf16_supported(including_emulation=False) else torch.half
    model = AutoModelForMaskedLM.from_config(AutoConfig.from_pretrained(args.model_config)).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    scaler = torch.amp.GradScaler(device.type, enabled=gpu and half == torch.half)
    dataset = JsonlShardDataset(StreamConfig(args.shards_index, repeat=args.max_steps))
    # With one worker the batches come in the trainer's order.
    batches = iter(
        DataLoader(dataset, BATCH_SIZE, collate_fn=collate_dynamic_padding, num_workers=1, pin_memory=gpu)
    )

    began, tokens = time.perf_counter(), 0
    for _ in range(args.max_steps):
        for batch in islice(batches, ACCUMULATION):
            tokens += int(batch["attention_mask"].sum())
            batch["labels"] = batch.pop("mlm_labels")
            with torch.autocast(device.type, half, enabled=gpu):
                loss = model(
                    **{name: rows.to(device, non_blocking=True) for name, rows in batch.items()}
                ).loss
            scaler.scale(loss / ACCUMULATION).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        line = {"loss": loss.item(), "tokens": tokens, "elapsed": time.perf_counter() - began}
        print(json.dumps(line | {"peak_memory_mb": torch.cuda.max_memory_allocated() / 1e6 if gpu else None}))


if __name__ == "__main__":
    main()
