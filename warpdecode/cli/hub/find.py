"""Finds a checkpoint: a folder, or a Hugging Face name to download."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath

from warpdecode.cli.hub.download import download, remove_partial_files, require_room
from warpdecode.files import read_json
from warpdecode.protocol import StartupError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TEXT_FILES = [
    "config.json",
    "hf_quant_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _INDEX,
]


def find_model(model: str, revision: str | None) -> tuple[Path, Callable[[], object] | None]:
    """Return the folder, and for a Hub model a function that downloads the weights into it.

    The weights come later so that a model that cannot be served is refused before its download.
    """
    path = Path(os.path.expanduser(model))
    if (path / "snapshots").is_dir() and not (path / "config.json").exists():
        return _snapshot(path, revision), None
    if path.is_dir():
        if revision:
            raise StartupError(f"--revision needs a Hugging Face name, but {model} is a folder.")
        return path, None
    if path.exists():
        raise StartupError(f"{model} is a file. Give the folder that holds config.json.")
    folder = download(model, revision, _TEXT_FILES)
    return folder, partial(_download_weights, model, folder)


def _snapshot(cached: Path, revision: str | None) -> Path:
    """Choose a revision in one of the Hub cache's `models--org--name` folders."""
    snapshots = {path.name: path for path in (cached / "snapshots").iterdir() if path.is_dir()}
    ref = cached / "refs" / (revision or "main")
    commit = ref.read_text().strip() if ref.is_file() else revision
    if commit is None and len(snapshots) == 1:  # A download by commit leaves no ref.
        [commit] = snapshots
    if commit is None or commit not in snapshots:
        raise StartupError(
            f"{cached} has no snapshot of {revision or 'main'}. "
            f"With --revision, choose from: {', '.join(sorted(snapshots)) or 'none'}."
        )
    return snapshots[commit]


def _download_weights(name: str, folder: Path) -> None:
    """With the weights in the cache, this needs no network."""
    if (folder / _SINGLE).exists():
        return
    files = _shards(folder / _INDEX) if (folder / _INDEX).exists() else [_SINGLE]
    if missing := [file for file in files if not (folder / file).exists()]:
        commit = folder.name
        require_room(name, commit, missing)
        download(name, commit, missing)
        remove_partial_files(name)  # Of a replica that was stopped while we took over its files.


def _shards(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(v, str) for v in shards.values()):
        raise StartupError(f"{index} needs a weight_map from tensor names to files.")
    paths = sorted(map(PurePosixPath, set(shards.values())))
    for path in paths:
        if path.is_absolute() or ".." in path.parts or "\\" in str(path) or not path.parts:
            raise StartupError(f"{index} names {str(path)!r}, which is no file in its folder.")
    return [str(path) for path in paths]
