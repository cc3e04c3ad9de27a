"""Makes the model that a run starts from: the default BERT, a new one from a config, or a pretrained one.

Weights are fp32 whatever they were on disk, since small updates vanish in half precision.
"""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForMaskedLM

from data_tools.errors import ShardloopError, first_line
from data_tools.storage import json_checksum, read_json
from data_tools.tokenizer import ensure_frame, load_tokenizer, vocabulary_size
from trainer.config import Config
from trainer.data.randomness import seed_for
from trainer.model.pretrained import load_pretrained

log = logging.getLogger("shardloop")

DEFAULT_BERT = {
    "model_type": "bert",
    "num_hidden_layers": 6,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "intermediate_size": 2048,
    "hidden_act": "gelu",
    "type_vocab_size": 2,
}
_BOOKKEEPING = {"architectures", "transformers_version", "_name_or_path", "torch_dtype", "dtype"}


@dataclass(frozen=True)
class StartingModel:
    model: Any
    fingerprint: str  # tells whether a later start names the same model
    carried: dict[str, torch.Tensor] = field(default_factory=dict)  # unused by the task, but saved with it


def load_masking_tokenizer(source: str) -> Any:
    tokenizer = load_tokenizer(source)
    ensure_frame(tokenizer)  # so that the saved tokenizer frames a prompt as training framed its sequences
    return tokenizer


def load_model(config: Config, tokenizer: Any) -> StartingModel:
    torch.manual_seed(seed_for(("weights", config.seed)))  # on the CPU, so that no GPU changes the draw
    vocab_size = vocabulary_size(tokenizer)
    if config.model_name_or_path:
        start = _pretrained_model(config, vocab_size)
    else:
        start = _new_model(config, tokenizer, vocab_size)
    # Switches for inference. With the first, transformers would refuse to save the model.
    start.model.config.output_attentions = start.model.config.output_hidden_states = False
    start.model.config.return_dict = True
    _check_it_runs(start.model, config.model_name_or_path or config.model_config)
    return start


def _check_it_runs(model: Any, source: object) -> None:
    """Many bad values get through the building, and only fail in use, or hours later in the first save."""
    try:
        with torch.no_grad(), TemporaryDirectory() as folder:
            model.train()(
                input_ids=torch.arange(7)[None, : longest_sequence(model)] % model.config.vocab_size
            )
            model.config.save_pretrained(folder)
    except (MemoryError, OSError):
        raise
    except Exception as error:
        raise ShardloopError(
            f"{source}: its model does not work ({_cause(error)}); mend its config"
        ) from error


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or first_line(error)


def _pretrained_model(config: Config, vocab_size: int) -> StartingModel:
    model, fingerprint, carried = load_pretrained(config.model_name_or_path)
    positions = getattr(model.config, "max_position_embeddings", None)
    if "max_position_embeddings" in config.given and config.max_position_embeddings != positions:
        raise ShardloopError(
            f"--max_position_embeddings cannot change a pretrained model's {positions}; "
            "leave it out, and use --max_seq_length for shorter sequences"
        )
    if vocab_size > model.config.vocab_size:  # it grows for added tokens, and never shrinks
        log.warning("the embedding grows from %d to the tokenizer's %d", model.config.vocab_size, vocab_size)
        model.resize_token_embeddings(vocab_size)
    return StartingModel(model, fingerprint, carried)


def _new_model(config: Config, tokenizer: Any, vocab_size: int) -> StartingModel:
    settings = _read_architecture(config.model_config) if config.model_config else dict(DEFAULT_BERT)
    if "max_position_embeddings" in config.given or "max_position_embeddings" not in settings:
        settings["max_position_embeddings"] = config.max_position_embeddings
    defaults = AutoConfig.for_model(settings["model_type"])
    from_tokenizer = {"vocab_size": vocab_size}
    for name in (f"{role}_token_id" for role in ("pad", "bos", "eos", "cls", "sep", "mask")):
        if hasattr(defaults, name):
            from_tokenizer[name] = getattr(tokenizer, name)
    try:
        architecture = AutoConfig.for_model(**settings | from_tokenizer)
        model = AutoModelForMaskedLM.from_config(architecture, dtype=torch.float32)
    except Exception as error:  # transformers checks few values, so a bad one fails in any way
        where, cause = config.model_config or "the default model", _cause(error)
        raise ShardloopError(f"{where}: no model can be built from it ({cause}); mend that value") from error
    if unknown := _ignored_keys(settings | from_tokenizer, defaults):
        log.warning("%s: %s does not use %s", config.model_config, defaults.model_type, ", ".join(unknown))
    return StartingModel(model, json_checksum(settings))


def _ignored_keys(settings: dict[str, Any], defaults: Any) -> list[str]:
    """transformers keeps any key that it does not know, so a misspelt one would pass unnoticed."""
    whole = vars(AutoConfig.for_model(**settings))

    def changes_nothing_else(key: str) -> bool:  # ModernBERT turns some keys into others
        without = AutoConfig.for_model(**{name: value for name, value in settings.items() if name != key})
        return vars(without) | {key: whole[key]} == whole

    extra = settings.keys() & whole.keys() - vars(defaults).keys()
    return sorted(filter(changes_nothing_else, extra))


def _read_architecture(path: Path) -> dict[str, Any]:
    path = path / "config.json" if path.is_dir() else path
    document = read_json(path)
    if not isinstance(document, dict):
        raise ShardloopError(f"{path}: must hold one JSON object, like a transformers config.json")
    kind = document.setdefault("model_type", "bert")  # Google's own BERT configs do not name one
    if (
        not isinstance(kind, str)
        or kind not in CONFIG_MAPPING
        or CONFIG_MAPPING[kind] not in MODEL_FOR_MASKED_LM_MAPPING
    ):
        raise ShardloopError(
            f'{path}: transformers has no masked LM of "model_type" {kind!r}; try bert, roberta or modernbert'
        )
    return {name: value for name, value in document.items() if name not in _BOOKKEEPING}


def first_position(model: Any) -> int:
    """0, except that RoBERTa and its kin keep the first rows of their position table for padding."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def longest_sequence(model: Any) -> int | None:
    positions = getattr(model.config, "max_position_embeddings", None)
    return positions - first_position(model) if positions and positions > 0 else None
