"""The checkpoint format, and its one owner: a Hugging Face folder that appears whole or not at all.

saving.py decides when one is written and deleted, and resume.py which one a run continues from.
docs/checkpoint-format.md is the specification.
"""

import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from data_tools.errors import ShardloopError
from data_tools.index import check_version
from data_tools.storage import file_checksum, json_checksum, read_json, sync, write_json
from trainer.model.tuning import has_adapter

FORMAT_VERSION = 2
MANIFEST, STATE = "checkpoint.json", "trainer_state.pt"


class Damaged(ShardloopError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    identity: dict[str, Any]  # what decides the run, and must not change
    arithmetic: dict[str, Any]  # what may change, at the price of other rounding or dropout
    validation: dict[str, Any] | None  # "loss" and "data", if this very step was validated


def checkpoint_folders(output_dir: Path) -> dict[int, Path]:
    """By step, newest first. Time stamps say nothing: copying a folder changes them."""
    found = [path for path in output_dir.glob("step-*") if re.fullmatch(r"step-[1-9]\d*", path.name)]
    return dict(sorted(((int(path.name[5:]), path) for path in found), reverse=True))


@contextmanager
def appearing_whole(path: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill, and gives it its name once all of it is on the disk."""
    draft = path.with_name(f".saving-{path.name}")
    draft.mkdir()
    try:
        yield draft
        for file in (*draft.rglob("*"), draft):
            sync(file)
        draft.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def delete(path: Path) -> None:
    """The name goes first, so that a kill leaves no half of a checkpoint under it."""
    doomed = path.rename(path.with_name(f".deleting-{path.name}"))
    shutil.rmtree(doomed, ignore_errors=True)


def clear_leftovers(output_dir: Path) -> None:
    for path in (*output_dir.glob(".saving-*"), *output_dir.glob(".deleting-*")):
        shutil.rmtree(path, ignore_errors=True)


def write_model(folder: Path, model: Any, tokenizer: Any, carried: dict[str, torch.Tensor]) -> None:
    if has_adapter(model):
        model.save_pretrained(folder, save_embedding_layers=False)  # "auto" would ask the hub
        (folder / "README.md").unlink(missing_ok=True)  # an empty form
        if model.can_generate():  # with the tokens at which a reply ends
            model.generation_config.save_pretrained(folder)
    else:
        with _deepspeed_hidden():
            model.save_pretrained(folder, state_dict=model.state_dict() | carried)
    tokenizer.save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):  # written for their owner alone, whatever the umask
        shutil.copymode(folder / "tokenizer_config.json", weights)


@contextmanager
def _deepspeed_hidden() -> Iterator[None]:
    """transformers imports it to save a model, if it is installed. That takes seconds, and can fail."""
    unused = "deepspeed" not in sys.modules
    sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if unused:
            del sys.modules["deepspeed"]


def write_state(folder: Path, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
    """Completes a folder that holds the model, with the trainer's state and the list of all its files."""
    with (folder / STATE).open("wb") as file:
        torch.save(state | {"format_version": FORMAT_VERSION, "step": checkpoint.step}, file)
    files = {
        str(path.relative_to(folder)): {"bytes": path.stat().st_size, "sha256": file_checksum(path)}
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    manifest = {"format_version": FORMAT_VERSION, **vars(checkpoint), "files": files}
    del manifest["path"]
    write_json(folder / MANIFEST, manifest | {"checksum": json_checksum(manifest)})


def read_checkpoint(path: Path, check_files: bool) -> Checkpoint:
    """Raises Damaged unless the manifest, and if asked every byte of the files, is as it was written."""
    try:
        manifest = read_json(path / MANIFEST)
    except ShardloopError as error:
        raise Damaged(f"{path} is damaged: its {MANIFEST} is missing or unreadable") from error
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format_version"), int):
        raise Damaged(f"{path} is damaged: its {MANIFEST} names no format version")
    check_version(path, "checkpoint", manifest["format_version"], FORMAT_VERSION)
    if manifest.pop("checksum", None) != json_checksum(manifest):
        raise Damaged(f"{path} is damaged: its {MANIFEST} has changed since it was written")
    for name, written in manifest["files"].items() if check_files else ():
        if fault := _fault(path / name, written):
            raise Damaged(f"{path} is damaged: {name} {fault}")
    return Checkpoint(
        path, manifest["step"], manifest["identity"], manifest["arithmetic"], manifest["validation"]
    )


def _fault(file: Path, written: dict[str, Any]) -> str | None:
    try:
        if file.stat().st_size != written["bytes"] or file_checksum(file) != written["sha256"]:
            return "has changed since it was written"
    except (FileNotFoundError, IsADirectoryError):
        return "is missing"
    except PermissionError:
        raise  # the file is sound, so going back would lose steps for nothing
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    return None


def load_weights(checkpoint: Checkpoint, model: Any) -> None:
    """Through transformers or peft, which may store weights under other names than the model's own."""
    if has_adapter(model):
        from peft import set_peft_model_state_dict

        report = set_peft_model_state_dict(model, load_file(checkpoint.path / "adapter_model.safetensors"))
        missing = {name for name, p in model.named_parameters() if p.requires_grad} & set(report.missing_keys)
    else:
        saved, report = type(model).from_pretrained(
            checkpoint.path, dtype=torch.float32, output_loading_info=True, use_kernels=False
        )
        if not (missing := report["missing_keys"]):
            model.load_state_dict(saved.state_dict())
    if missing:
        raise ShardloopError(
            f"{checkpoint.path}: the installed libraries find no {min(missing)} in it; "
            "continue with the versions that run.json names"
        )


def load_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Mapped from the file, so that a rank reads only what it keeps, and none of it by way of a GPU."""
    return torch.load(checkpoint.path / STATE, map_location="cpu", weights_only=True, mmap=True)
