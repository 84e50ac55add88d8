"""The file in which `warpdecode tune` keeps the tiles that it measured on one kind of card."""

import hashlib
import json
import logging
import re
from dataclasses import asdict
from pathlib import Path

import triton

from warpdecode.kernels.runtime.tiles import Tile

logger = logging.getLogger(__name__)


def tuned_path(card: str) -> Path:
    name = re.sub(r"[^a-z0-9]+", "-", card.lower())
    return Path(triton.knobs.cache.dir, f"warpdecode-{name}.json")


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def _kernels_digest() -> str:
    """A tile is only known to be right and fast for the code and compiler that it ran with."""
    sources = (path.read_text() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return _digest(triton.__version__, *sources)


def save_tuned(path: Path, tiles: dict[str, Tile]) -> None:
    fields = {name: asdict(tile) for name, tile in tiles.items()}
    content = {"kernels": _kernels_digest(), "check": _digest(json.dumps(fields)), "tiles": fields}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(content, indent=1))
    draft.replace(path)


def load_tuned(path: Path) -> dict[str, Tile]:
    """Return no tiles if the file is missing, stale or damaged."""
    try:
        content = json.loads(path.read_bytes())
        if content["check"] != _digest(json.dumps(content["tiles"])):
            raise ValueError("its checksum is wrong")
        if content["kernels"] == _kernels_digest():
            logger.info("Using %d tuned tiles from %s.", len(content["tiles"]), path)
            return {name: Tile(**fields) for name, fields in content["tiles"].items()}
        problem = "is from another version of warpdecode or Triton"
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        problem = f"is damaged ({error})"
    logger.warning("Ignoring %s, which %s. Run `warpdecode tune` again.", path, problem)
    return {}
