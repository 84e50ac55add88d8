"""A folder of safetensors files: what it holds, and its tensors one at a time."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from warpdecode.files import INDEX, WEIGHTS, read_file, require_target, weight_files
from warpdecode.protocol import StartupError


@dataclass(frozen=True, slots=True)
class Entry:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # In safetensors' spelling, such as "BF16".


class Checkpoint:
    """Reads only the files' headers until a tensor is asked for."""

    def __init__(self, folder: Path) -> None:
        self.entries: dict[str, Entry] = {}
        self._files = _find_files(folder)
        self.num_bytes = sum(file.stat().st_size for file in self._files)
        for file in self._files:
            with _open(file) as reader:
                for name in reader.offset_keys():
                    if name in self.entries:
                        other = self.entries[name].file.name
                        raise StartupError(f"Tensor {name} is in both {other} and {file}.")
                    view = reader.get_slice(name)
                    self.entries[name] = Entry(file, tuple(view.get_shape()), view.get_dtype())

    def read(self, name: str) -> Tensor:
        with _open(self.entries[name].file) as reader:
            tensor: Tensor = reader.get_tensor(name)
        return tensor

    def tensors(self, names: Container[str], mapped: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yield these tensors on the CPU, in the order that is fastest to read.

        Of a mapped tensor, only the pages that are used get read. They stay resident beside their
        copy until the file closes, so mapping is for taking a slice, which `pread` cannot do.
        """
        for file in self._files:
            with _open(file, "mmap" if mapped else "pread") as reader:
                for name in reader.offset_keys():
                    if name in names:
                        yield name, reader.get_tensor(name)


def _find_files(folder: Path) -> list[Path]:
    if not ((folder / WEIGHTS).exists() or (folder / INDEX).exists()):
        for name in (WEIGHTS, INDEX):
            require_target(folder / name)
        others = sorted(p.name for p in folder.iterdir() if p.suffix in (".bin", ".gguf", ".pt"))
        hint = f" It has {others[0]}, but only safetensors files are read." if others else ""
        raise StartupError(f"{folder} has neither {WEIGHTS} nor {INDEX}.{hint}")
    files = [folder / name for name in weight_files(folder)]
    if missing := [file.name for file in files if not file.is_file()]:
        more = f", and so are {len(missing) - 1} more" if missing[1:] else ""
        raise StartupError(f"Shard {missing[0]} is missing from {folder}{more}.")
    return files


def _open(file: Path, backend: str = "pread") -> Any:
    try:
        return safe_open(file, framework="pt", backend=backend)
    except (SafetensorError, OSError) as error:
        read_file(file, 32)  # It names a file that cannot be read, or is a Git LFS pointer.
        raise StartupError(f"{file} is cut off or damaged ({error}): download it again.") from None
