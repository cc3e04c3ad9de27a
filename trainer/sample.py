"""Fills the masks in a text with a trained model: `python -m trainer.sample DIR --prompt "a [MASK] day"`."""

import sys
from typing import Any

import torch

from data_tools.arguments import Parser
from data_tools.errors import ShardloopError, exit_status
from data_tools.inputs import expand_home
from trainer.checkpoint import checkpoint_folders
from trainer.logs import log_to_console
from trainer.model.loading import load_masking_tokenizer, longest_sequence
from trainer.model.pretrained import open_model

_CANDIDATES = 5


def find_model(source: str) -> str:
    """A run's folder stands for its final model, or else for its newest checkpoint."""
    folder = expand_home(source)
    models = (folder, folder / "final", *checkpoint_folders(folder).values())
    return next((str(path) for path in models if (path / "config.json").exists()), source)


@torch.no_grad()
def fill_masks(model: Any, tokenizer: Any, prompt: str) -> str:
    if tokenizer.mask_token is None:
        raise ShardloopError("this model's tokenizer has no mask token, so there is nothing to fill")
    ids = torch.tensor(tokenizer(prompt.replace("[MASK]", tokenizer.mask_token))["input_ids"])
    masks = (ids == tokenizer.mask_token_id).nonzero()[:, 0]
    if not len(masks):
        raise ShardloopError("--prompt has nothing to fill; put [MASK] in place of a word")
    if (limit := longest_sequence(model)) and len(ids) > limit:
        raise ShardloopError(f"--prompt has {len(ids)} tokens, and the model takes {limit}; shorten it")

    logits = model(input_ids=ids[None]).logits[0, masks, : len(tokenizer)]  # (masks, vocabulary)
    best = logits.softmax(-1).topk(min(_CANDIDATES, logits.shape[-1]))
    ids[masks] = best.indices[:, 0]
    lines = [prompt, f"-> {tokenizer.decode(ids, skip_special_tokens=True).strip()}"]
    for number, (shares, tokens) in enumerate(
        zip(best.values.tolist(), best.indices.tolist(), strict=True), 1
    ):
        guesses = (
            f"{tokenizer.decode([token])!r} {share:.1%}" for share, token in zip(shares, tokens, strict=True)
        )
        lines.append(f"mask {number}: {', '.join(guesses)}")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    def run() -> None:
        parser = Parser(prog="python -m trainer.sample", description="Fill the masks in a text.")
        parser.add_argument("model", metavar="DIR", help="a run's folder, a checkpoint, or any masked LM")
        parser.add_argument(
            "--prompt", default="This is one [MASK] the best.", help="a text with [MASK] in it"
        )
        args = parser.parse_args(argv)
        source = find_model(args.model)
        model, _ = open_model(source)
        print(fill_masks(model, load_masking_tokenizer(source), args.prompt))

    log_to_console()
    return exit_status(run)


if __name__ == "__main__":
    sys.exit(main())
