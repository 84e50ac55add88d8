"""Chooses an engine for each request, by remembering which prompts' prefixes were sent where.

A prefix is known by a hash of the request's salt and its tokens. The hashes only steer requests:
a collision can cost a cache hit, and never shares one.
"""

from collections import OrderedDict, deque
from collections.abc import Sequence

from warpdecode.protocol import Request

# A whole prompt is hashed in runs. Only the runs in which prompts part are hashed in pages too.
_RUN_TOKENS, _PAGE_TOKENS = 512, 16
_MAX_RUNS, _MAX_PAGES = 2**17, 2**16  # 67 million tokens, in about 40 MiB.
_TOKENS_PER_BRANCH = 32768  # A longer prefix needs more branches to be worth a second prefill.
_BUSY_FACTOR, _BUSY_MARGIN = 1.5, 8

# For each prefix, least recently used first: its last engine, and how many prompts have branched.
Table = OrderedDict[int, tuple[int, int]]


class Router:
    def __init__(self, num_slots: int, caches_prefixes: bool = True) -> None:
        self._margin, self._caches_prefixes = min(_BUSY_MARGIN, num_slots), caches_prefixes
        self._runs, self._pages = Table(), Table()
        self._recent: deque[int] = deque(maxlen=256)

    def choose(self, request: Request, loads: dict[int, int]) -> int:
        """`loads` has the count of open requests for each engine that serves."""
        prompt = request.prompt if self._caches_prefixes and not request.score_prompt else []
        runs = _chain(hash(f"salt {request.cache_salt!a}"), prompt, _RUN_TOKENS)

        def pages_of(run: int) -> list[int]:
            tokens = prompt[run * _RUN_TOKENS : (run + 1) * _RUN_TOKENS]
            return _chain(runs[run], tokens, _PAGE_TOKENS)

        run = _last_known(self._runs, runs)
        page = _last_known(self._pages, pages := pages_of(run))
        table, key = self._pages if page else self._runs, pages[page]  # The first is the run's.
        num_matched = run * _RUN_TOKENS + page * _PAGE_TOKENS
        holder, num_branches = table.get(key, (-1, 0))
        if num_matched and len(prompt) - num_matched >= _PAGE_TOKENS:
            # A session's turns each branch at a new place, and new sessions all at the same one.
            table[key] = holder, num_branches + 1
            if num_branches > num_matched // _TOKENS_PER_BRANCH:
                holder = -1
        engine = self._holder_or_idlest(holder, loads)
        _remember(self._runs, runs[1:], engine, _MAX_RUNS)
        for place in {num_matched, len(prompt), *(request.branch_points if prompt else ())}:
            _remember(self._pages, pages_of(place // _RUN_TOKENS)[1:], engine, _MAX_PAGES)
        self._recent.append(engine)
        return engine

    def _holder_or_idlest(self, holder: int, loads: dict[int, int]) -> int:
        """Recent requests count too, since a session has no open one between its turns."""
        least = min(loads.values())
        if holder in loads and loads[holder] < _BUSY_FACTOR * least + self._margin:
            return holder
        idle = [engine for engine, load in loads.items() if load <= least + 1]
        return min(idle, key=lambda engine: self._recent.count(engine) + loads[engine])


def _chain(key: int, tokens: Sequence[int], size: int) -> list[int]:
    """`key`, and then a key for the end of each `size` tokens."""
    keys = [key]
    for end in range(size, len(tokens) + 1, size):
        keys.append(hash((keys[-1], tuple(tokens[end - size : end]))))
    return keys


def _last_known(table: Table, keys: list[int]) -> int:
    return next((index for index in range(len(keys) - 1, 0, -1) if keys[index] in table), 0)


def _remember(table: Table, keys: list[int], engine: int, limit: int) -> None:
    for key in keys:
        _, num_branches = table.pop(key, (engine, 0))
        table[key] = engine, num_branches
    while len(table) > limit:
        table.popitem(last=False)
