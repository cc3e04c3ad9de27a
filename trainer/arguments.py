"""Makes a Config from the command line and a `--config` file, checking every value once."""

import argparse
import difflib
import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from data_tools.arguments import Parser
from data_tools.errors import ShardloopError
from data_tools.storage import read_json
from trainer.config import Config

SETTINGS = {setting.name: setting for setting in fields(Config) if setting.metadata}
_RIVALS = [  # two ways to say one thing
    ("max_steps", "epochs"),
    ("grad_accum", "global_batch_size"),
    ("warmup_ratio", "warmup_steps"),
    ("model_config", "model_name_or_path"),
]


def parse_config(argv: list[str] | None = None) -> Config:
    flags = vars(_make_parser().parse_args(argv))
    path = flags.pop("config", None)
    stored = _read_settings(path) if path else {}
    for pair in _RIVALS:
        for source, place in ((flags, ""), (stored, f"{path}: ")):
            if source.keys() >= set(pair):
                raise ShardloopError(f"{place}--{pair[0]} and --{pair[1]} set the same thing; give only one")
        if flags.keys() & set(pair):
            stored = {name: value for name, value in stored.items() if name not in pair}
    values = stored | flags
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    values["tokenizer_dir"] = values.get("tokenizer_dir") or values.get("model_name_or_path", "")
    for name in ("shards_index", "tokenizer_dir", "output_dir"):
        if not values.get(name):
            raise ShardloopError(f"--{name} is required (see `python -m trainer.pretrain --help`)")
    if values.get("show_step"):  # it may run beside the training, whose GPU has no memory to spare
        values["device"] = "cpu"
    config = Config(**values, given=frozenset(stored | flags))
    if config.min_lr > config.lr:
        raise ShardloopError(f"--min_lr {config.min_lr} is above --lr {config.lr}; lower it")
    return config


def _make_parser() -> Parser:
    parser = Parser(
        prog="python -m trainer.pretrain",
        usage="torchrun --nproc_per_node N -m trainer.pretrain --shards_index I --tokenizer_dir T "
        "--output_dir O [...]",
        description="Pretrain a masked language model. The same command, run again, continues the run.",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="JSON with these names; flags override it"
    )
    groups: dict[str, Any] = {}
    for name, setting in SETTINGS.items():
        options = dict(setting.metadata)
        group = options.pop("group")
        if group not in groups:
            groups[group] = parser.add_argument_group(group)
        if options["type"] is bool:
            options = {"help": options["help"], "action": "store_true"}
        elif setting.default:
            options["help"] += f" (default: {setting.default})"
        groups[group].add_argument(f"--{name}", **options)
    return parser


def _read_settings(path: Path) -> dict[str, Any]:
    document = read_json(path)
    if not isinstance(document, dict):
        raise ShardloopError(f'{path}: must hold one JSON object, such as {{"lr": 0.0002}}')
    settings = {}
    for name, value in document.items():
        if name not in SETTINGS:
            close = difflib.get_close_matches(name.strip("- ").lower(), SETTINGS, n=1)
            advice = f'did you mean "{close[0]}"?' if close else "the names are those of `--help`"
            raise ShardloopError(f"{path}: {json.dumps(name)} is not a setting; {advice}")
        if value is not None:
            try:
                settings[name] = _convert(value, SETTINGS[name].metadata)
            except argparse.ArgumentTypeError as error:
                raise ShardloopError(f'{path}: "{name}" {error}') from error
    # A recipe and its model file travel together.
    if "model_config" in settings and (beside := path.parent / settings["model_config"]).exists():
        settings["model_config"] = beside
    return settings


def _convert(value: Any, options: Mapping[str, Any]) -> Any:
    """A JSON value passes the check that its flag would."""
    if "nargs" in options:
        if isinstance(value, list) and len(value) == options["nargs"]:
            return [options["type"](str(item)) for item in value]
        wanted = f"a list of {options['nargs']} numbers"
    elif options["type"] is bool:
        if isinstance(value, bool):
            return value
        wanted = "true or false"
    elif "choices" in options:
        if value in options["choices"]:
            return value
        wanted = f"one of {', '.join(options['choices'])}"
    elif isinstance(value, bool | list | dict):
        wanted = "a single number or string"
    else:
        return options["type"](str(value))
    raise argparse.ArgumentTypeError(f"must be {wanted}, not {json.dumps(value)[:40]}")
