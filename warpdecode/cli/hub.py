"""Finds a checkpoint: a folder, or a Hugging Face name to download into the Hub's cache.

A download starts only if it fits the disk, and leaves no partial files.
"""

import glob
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath

from huggingface_hub import constants, errors, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]
from tqdm import tqdm

from warpdecode.files import COMPAT, INDEX, weight_files
from warpdecode.protocol import StartupError

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_TEXT_FILES = [
    *("config.json", "hf_quant_config.json", "generation_config.json", INDEX),
    *(folder + name for folder in ("", f"{COMPAT}/") for name in _TOKENIZER_FILES),
]
_PARTIAL = "blobs/*.incomplete"  # The library writes ETAG.RANDOM.incomplete, and never resumes it.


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
    folder = _download(model, revision, _TEXT_FILES)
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
    paths = list(map(PurePosixPath, weight_files(folder)))
    for path in paths:
        if path.is_absolute() or ".." in path.parts or "\\" in str(path) or not path.parts:
            problem = f"names {str(path)!r}, which is no file in its folder"
            raise StartupError(f"{folder / INDEX} {problem}.")
    if missing := [str(path) for path in paths if not (folder / path).exists()]:
        commit = folder.name
        _require_room(name, commit, missing)
        _download(name, commit, missing)
        remove_partial_files(name)  # Of a replica that was stopped while we took over its files.


def _download(name: str, revision: str | None, files: Sequence[str]) -> Path:
    """Fetch those of `files` that the repository has, and return their snapshot's folder."""
    patterns = [glob.escape(file) for file in files]
    with _explaining_errors(name, revision), _exiting_cleanly_on_signals(name):
        remove_partial_files(name)
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))


def _require_room(name: str, commit: str, files: Sequence[str]) -> None:
    """Raise `StartupError` unless the repository has all of `files`, and the disk can hold them."""
    patterns, folder = [glob.escape(file) for file in files], _cache_folder(name)
    with _explaining_errors(name, commit):
        # Measured first, so that a file that another replica finishes meanwhile counts only once.
        free, begun = shutil.disk_usage(folder).free, _partial_bytes(folder)
        found = snapshot_download(name, revision=commit, allow_patterns=patterns, dry_run=True)
    if absent := sorted(set(files) - {file.filename for file in found}):
        raise StartupError(f"{name} has no file {absent[0]}. Weights must be safetensors files.")
    needed = sum(file.file_size or 0 for file in found if file.will_download) - begun
    if needed > free:
        size = partial(tqdm.format_sizeof, suffix="B")
        raise StartupError(
            f"{name} needs {size(needed)} more of disk, but {folder} has {size(free)} free. "
            "Make room, or move the cache with HF_HOME (in Docker, with `-v FOLDER:/cache`)."
        )


def remove_partial_files(name: str) -> None:
    """Remove what killed downloads have left. A running one holds its file's lock."""
    folder = _cache_folder(name)
    for file in folder.glob(_PARTIAL):
        etag = file.name.partition(".")[0]
        lock = folder.parent / ".locks" / folder.name / f"{etag}.lock"
        with suppress(OSError), WeakFileLock(lock, timeout=0.1):  # Held, or a read-only cache.
            file.unlink()


def _cache_folder(name: str) -> Path:
    root = Path(constants.HF_HUB_CACHE).expanduser()
    return root / repo_folder_name(repo_id=name, repo_type="model")


def _partial_bytes(folder: Path) -> int:
    """The disk that other replicas' downloads of this model have taken so far."""
    total = 0
    for file in folder.glob(_PARTIAL):
        with suppress(FileNotFoundError):
            total += file.stat().st_blocks * 512
    return total


@contextmanager
def _exiting_cleanly_on_signals(name: str) -> Iterator[None]:
    """The library's threads cannot be stopped, and would start new files as we removed the old.

    So the process becomes one that has no threads, and only removes the files.
    """

    def stop(number: int, _: object) -> None:
        call = f"hub.remove_partial_files({name!a})"
        code = f"import sys, {__name__} as hub; {call}; sys.exit({128 + number})"
        os.execv(sys.executable, [sys.executable, "-c", code])

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _explaining_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise StartupError(f"{name} is neither a folder nor a Hugging Face name.") from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{name} has no revision {revision}.") from None
    except errors.RepositoryNotFoundError:
        raise StartupError(
            f"{name} is not a folder, and Hugging Face has no such model that we may read. "
            "For a private or gated one, set HF_TOKEN."
        ) from None
    except Exception as error:  # The library passes on those of its HTTP client and of the disk.
        cause = error.__cause__ if isinstance(error, errors.DryRunError) else None
        reason = " ".join(str(cause or error).split())
        raise StartupError(f"{name} is not a folder, and cannot be downloaded: {reason}") from None
