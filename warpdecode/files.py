"""Reads a checkpoint's text and JSON files, for the server and the engine alike."""

import json
from contextlib import suppress
from os.path import lexists
from pathlib import Path
from typing import Any

from warpdecode.protocol import StartupError

IF_CUT_OFF = "If it was cut off, download it again."
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
COMPAT = "tokenizer-compat"


def tokenizer_file(folder: Path, name: str) -> Path:
    """Qwen4's own tokenizer is code, which we never run. It ships a plain one in a subfolder."""
    return folder / COMPAT / name if lexists(folder / COMPAT / name) else folder / name


def require_target(path: Path) -> None:
    """The Hub's cache holds symlinks, which break if only a snapshot is mounted or copied."""
    if path.is_symlink() and not path.exists():
        raise StartupError(
            f"{path} is missing: it is a link to {path.readlink()}, which is not there. "
            "Mount or copy the whole models--org--name folder, or download it again."
        )


def read_file(path: Path, num_bytes: int = -1) -> bytes:
    require_target(path)
    try:
        with path.open("rb") as file:
            content = file.read(num_bytes)
    except FileNotFoundError:
        raise StartupError(f"{path} is missing.") from None
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    if content.startswith(b"version https://git-lfs"):
        raise StartupError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    return content


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a file, in any of JSON's encodings, with or without a BOM."""
    try:
        value = json.loads(read_file(path))
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}. {IF_CUT_OFF}") from None
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return value


def weight_files(folder: Path) -> list[str]:
    """The names of a checkpoint's safetensors files, which need not be there yet."""
    if (folder / INDEX).exists() and not (folder / WEIGHTS).exists():
        return _indexed_files(folder)
    with suppress(StartupError):  # Quantisers put the draft head in a file beside the single one.
        if WEIGHTS in (names := _indexed_files(folder)):
            return [name for name in names if (folder / name).exists()]
    return [WEIGHTS]


def _indexed_files(folder: Path) -> list[str]:
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(v, str) for v in shards.values()):
        raise StartupError(f"{folder / INDEX} needs a weight_map from tensor names to files.")
    return sorted(set(shards.values()))
