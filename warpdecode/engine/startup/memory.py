"""How much memory the engine may use, and how many tokens of KV cache that leaves."""

from collections.abc import Callable
from dataclasses import replace

import torch

from warpdecode.engine.plan import PAGE_SIZE, pages_for
from warpdecode.engine.runner.transfers import STAGING_BYTES
from warpdecode.engine.scheduler.host_cache import HostCache
from warpdecode.engine.startup.device import describe
from warpdecode.engine.startup.host_memory import host_available
from warpdecode.model.load import Loader
from warpdecode.model.parallel import Rank
from warpdecode.options import EngineOptions
from warpdecode.protocol import StartupError

# For the CUDA graphs, which can only be captured after the cache, and for copies to the host.
_GPU_RESERVE_BYTES = (1 << 30) + STAGING_BYTES
_HOST_CACHE_POOLS = 3  # By default the host cache is no larger than this many KV caches.
_STATES_PER_SLOT = 6  # A sequence's own, and the snapshots that its next turn may need.


def gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB"


class MemoryBudget:
    """Create it before anything is allocated. Ranks use it in step, and get the same answers."""

    def __init__(
        self, device: torch.device, options: EngineOptions, rank: Rank, has_head: bool = False
    ) -> None:
        self.device, self._options, self._rank = device, options, rank
        self.head_advice = " --max-draft-tokens 0 saves the draft head's memory." * has_head
        self._left_alone = 0
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            self._left_alone = max(free - int(total * options.gpu_memory_utilization), 0)

    def available(self) -> int:
        if self.device.type == "cuda":
            own = torch.cuda.mem_get_info(self.device)[0] - self._left_alone
        else:
            own = host_available(self._rank.size)
        return self._least(own)

    def place(self, loader: Loader, measure: Callable[[Loader], int]) -> tuple[Loader, int]:
        """Return a loader whose weights fit, and their bytes on the device.

        An n-gram table goes to the host, if that has room, unless the GPU could hold it twice.
        """
        num_bytes, on_host, note = measure(loader), replace(loader, table_on_host=True), ""
        if loader.config.streams and self.device.type == "cuda":
            table = -self._least(measure(on_host) - num_bytes)  # Every rank must decide alike.
            if table > (room := self._room_for_table()):
                note = (
                    f"That includes an n-gram table of {gib(table)}, for which the host has only "
                    f"{gib(room)}: raise the container's memory limit, or lower --host-cache-gib. "
                )
            elif self._least(self.available() - num_bytes) < table:
                loader, num_bytes = on_host, num_bytes - table
        if num_bytes > (available := self.available()):
            each = " on each rank" if self._rank.size > 1 else ""
            raise StartupError(
                f"The model is too large for the {describe(self.device)}: its weights take "
                f"{gib(num_bytes)} and {gib(available)} of memory is available{each}. "
                f"{note}{self._advice()}"
            )
        return loader, num_bytes

    def _least(self, value: float) -> int:
        return self._rank.minimum(int(value), self.device)

    def _room_for_table(self) -> int:
        """A rank's part of the host's memory, less what --host-cache-gib has promised."""
        options, size = self._options, self._rank.size
        promised = (options.enable_prefix_caching and options.host_cache_gib) or 0
        share = min(host_available(size), options.host_share_bytes / size)
        return max(self._least(share - promised * 2**30 / options.num_engines / size), 0)

    def _advice(self) -> str:
        advice = "Free some memory, use a smaller model, or halve this one with --dtype bfloat16."
        if self.device.type == "cuda":
            fraction = self._options.gpu_memory_utilization
            advice = (
                f"Free the card, raise --gpu-memory-utilization ({fraction}), add GPUs with "
                "--tensor-parallel-size, or use a smaller or quantised model (--quantization)."
            )
        elif self._options.dtype == "bfloat16":
            advice = "Free some memory or use a smaller model."
        return advice + self.head_advice

    def num_pages(
        self, bytes_per_token: int, context: int, num_slots: int, num_state_pages: int = 0
    ) -> int:
        """Size the KV cache from what is left now. `context` is the longest that is wanted.

        A lone request's recurrent state takes `num_state_pages` more, which are not counted.
        """
        room = self.available() - (_GPU_RESERVE_BYTES if self.device.type == "cuda" else 0)
        most = room // (bytes_per_token * PAGE_SIZE) - num_state_pages - 1  # One page is padding.
        if most < 1:
            raise StartupError(f"The model leaves no memory for the KV cache. {self._advice()}")
        if wanted := self._options.max_total_tokens:
            if pages_for(wanted) > most:
                raise StartupError(
                    f"--max-total-tokens {wanted} takes {gib(wanted * bytes_per_token)}, and the "
                    f"memory that is left holds {most * PAGE_SIZE} tokens.{self.head_advice}"
                )
            return pages_for(wanted)
        if self.device.type == "cuda":
            return most
        # The CPU takes half, unless asked for a longer context, and no more than its slots can use.
        most = min(max(most // 2, pages_for(self._options.max_model_len or 1)), most)
        return min(most, (pages_for(context) + _STATES_PER_SLOT * num_state_pages) * num_slots)

    def require_host_cache(self, taken_bytes: int = 0) -> int:
        """Refuse a --host-cache-gib that does not fit. Return the host memory that a rank has."""
        wanted, size = self._options.host_cache_gib, self._rank.size
        room = max(self._least(host_available(size)) - taken_bytes, 0)
        if wanted and self._options.enable_prefix_caching and not 0 < wanted * 2**30 <= room * size:
            raise StartupError(
                f"--host-cache-gib {wanted:g} does not fit the {gib(room * size)} of host memory "
                "that is available. Lower it, or raise the container's memory limit."
            )
        return room

    def host_cache(self, page_bytes: int, num_pages: int) -> HostCache:
        """By default, engines on GPUs divide half of the host's free memory.

        They stop growing at a quarter, for other servers on the host, which saw the same memory.
        """
        wanted, size = self._options.host_cache_gib, self._rank.size
        num_engines = self._options.num_engines
        is_gpu, pool_bytes = self.device.type == "cuda", num_pages * page_bytes
        if not self._options.enable_prefix_caching or not (is_gpu if wanted is None else wanted):
            return HostCache()
        room = self.require_host_cache(0 if is_gpu else pool_bytes)
        default = min(room // 2, _HOST_CACHE_POOLS * pool_bytes * num_engines)
        num_rows = (int(wanted * 2**30) // size if wanted else default) // num_engines // page_bytes
        return HostCache(num_rows, lambda: bool(wanted) or host_available(size) > room // 4)
