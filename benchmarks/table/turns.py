"""The rows of the table of an agent's turns, and its Markdown."""

import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from statistics import fmean

from benchmarks.table.results import Record
from warpdecode.cli.bench.client import Body
from warpdecode.cli.bench.sessions import SYSTEM_TOKENS, Sessions

# The median turn in public traces of coding agents. So many characters add about 875 tokens.
REPLY_TOKENS, RESULT_LENGTH = 214, 3600


@dataclass(frozen=True, slots=True)
class Row:
    num_sessions: int
    history_tokens: int
    num_turns: int  # Timed, in each session.
    is_one_at_a_time: bool = False  # Otherwise all sessions send their turns at once.

    @property
    def name(self) -> str:
        suffix = "-serial" if self.is_one_at_a_time else ""
        return f"{self.num_sessions}x{self.history_tokens // 1000}k{suffix}"

    def scripts(self, seed: int) -> list[list[Body]]:
        """Each session's requests, as `warpdecode bench` makes them."""
        sessions = Sessions(random.Random(seed))
        sessions.opening()  # Its first request draws from the same generator.
        size = self.history_tokens, self.num_turns
        return [sessions.session(*size) for _ in range(self.num_sessions)]

    def typical_seed(self) -> int:
        """The first whose timed turns are typical on average, which so few seldom are by chance.

        Each row has seeds of its own, so that none finds another's prompts in the cache.
        """

        def is_typical(seed: int) -> bool:
            timed = [body for script in self.scripts(seed) for body in script[1:]]
            reply = fmean(body["max_tokens"] for body in timed)
            result = fmean(len(body["messages"][-1]["content"]) for body in timed)
            return abs(reply / REPLY_TOKENS - 1) < 0.1 and abs(result / RESULT_LENGTH - 1) < 0.1

        return next(filter(is_typical, count(zlib.crc32(self.name.encode()))))


COMPARED = ("warpdecode", "vllm")
HOST_CACHE, NO_HOST_CACHE = "small-pool", "small-pool-no-host"
_OVERFLOW = Row(4, 48_000, 2)
ROWS = {
    **dict.fromkeys(COMPARED, (Row(1, 24_000, 6), Row(1, 90_000, 6), Row(8, 24_000, 4))),
    **dict.fromkeys((HOST_CACHE, NO_HOST_CACHE), (Row(4, 48_000, 2, True), _OVERFLOW)),
}
_TIMES = {
    "Mean turn": ("turn_mean_ms", ".0f"),
    "First token": ("ttft_median_ms", ".0f"),
    "Per token": ("tpot_median_ms", ".2f"),
    "Longest pause": ("longest_pause_ms", ".0f"),
}
_MOST_BUNDLED = 0.05  # Of tokens. About one random token in a hundred is part of a character.


def small_pool_tokens() -> int:
    """Half of the sessions' histories, which share the system prompt."""
    own = _OVERFLOW.history_tokens - SYSTEM_TOKENS
    return (SYSTEM_TOKENS + _OVERFLOW.num_sessions * own) // 2


def summary(record: Record) -> str:
    times = [f"{name.lower()} {record[key]:{spec}}" for name, (key, spec) in _TIMES.items()]
    return f"{record['engine']} {record['row']}, ms: {', '.join(times)}; hits {_hits(record)}"


def markdown(records: list[Record], model: str) -> str:
    records = [each for each in records if each["model"] == model]
    lines = [f"{model}, random FP8 weights. Times are in ms, and ratios in brackets.", ""]
    for pair in (COMPARED, (HOST_CACHE, NO_HOST_CACHE)):
        if chosen := [each for each in records if each["engine"] in pair]:
            lines += [*_table(chosen, pair), ""]
    lines += dict.fromkeys(map(_origin, records))
    return "\n".join([*lines, *(doubt for each in records for doubt in _doubts(each))])


def _table(records: list[Record], engines: tuple[str, str]) -> Iterator[str]:
    yield f"| {' / '.join(engines)} | History | {' | '.join(_TIMES)} | Hit rate |"
    yield "| --- " * (len(_TIMES) + 3) + "|"
    cells = {(each["engine"], each["row"]): each for each in records}
    for row, history in {each["row"]: each["history_tokens"] for each in records}.items():
        pair = [cells.get((engine, row)) for engine in engines]
        times = [_cell(pair, key, spec) for key, spec in _TIMES.values()]
        hits = " / ".join(_hits(each) if each else "-" for each in pair)
        yield f"| {row} | {history / 1000:.0f}K | {' | '.join(times)} | {hits} |"


def _cell(pair: list[Record | None], key: str, spec: str) -> str:
    """A ratio needs the same card, and the same numbers of tokens in and out."""
    text = " / ".join(format(each[key], spec) if each else "-" for each in pair)
    first, second = pair
    if not first or not second:
        return text
    if differing := [
        k for k in ("card", "prompt_tokens", "output_tokens") if first[k] != second[k]
    ]:
        return f"{text} (other {differing[0]})"
    return f"{text} ({second[key] / first[key]:.2f})"


def _hits(record: Record) -> str:
    return f"{record['hit_rate'] or 0:.1%}"


def _origin(record: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    return f"- {record['engine']}: {record['card']}, commit {record['commit']}, {versions}."


def _doubts(record: Record) -> Iterator[str]:
    where = f"- Warning: in {record['engine']}'s {record['row']},"
    if number := record["num_short_replies"]:
        yield f"{where} {number} replies ended early."
    if (number := record["num_bundled_tokens"]) > _MOST_BUNDLED * record["output_tokens"]:
        yield f"{where} {number} of {record['output_tokens']} tokens had no chunk of their own."
    if number := record["num_compiled"]:
        yield f"{where} {number} kernels were compiled, which may have held up a turn."
