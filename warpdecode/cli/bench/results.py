"""Sums up the timings of a run, and prints them as a table or as JSON."""

import json
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean, quantiles

from warpdecode.cli.bench.client import Run


class LevelResult:
    """One concurrency level. The figures cover the requests that succeeded, or are None."""

    def __init__(self, concurrency: int, run: Run) -> None:
        timings, errors = run.timings, run.errors
        ttft_s = [timing.arrivals_s[0] for timing in timings]  # Time to first token.
        streams = [(t.arrivals_s, t.output_tokens) for t in timings if len(t.arrivals_s) > 1]
        # A request's mean time per output token after the first.
        tpot_s = [(times[-1] - times[0]) / (n - 1) for times, n in streams if n > 1]
        self.concurrency = concurrency
        self.num_requests = len(timings) + errors.total()
        self.num_failed = errors.total()
        self.errors = dict(errors)  # How many requests failed with each message.
        self.duration_s = run.duration_s
        # Both counts are totals, as the server reported them.
        self.prompt_tokens = sum(timing.prompt_tokens for timing in timings)
        self.output_tokens = sum(timing.output_tokens for timing in timings)
        self.output_tokens_per_s = self.output_tokens / run.duration_s
        self.ttft_median_ms = _percentile_ms(ttft_s, 50)
        self.ttft_p99_ms = _percentile_ms(ttft_s, 99)
        self.tpot_median_ms = _percentile_ms(tpot_s, 50)
        self.tpot_p99_ms = _percentile_ms(tpot_s, 99)
        self.tokens_per_step = run.tokens_per_step  # By the server's counters: others' drafts too.


class SessionsResult(LevelResult):
    """A request is a turn. Only `history_tokens` covers a session's first, cold one."""

    def __init__(self, cold: Run, warm: Run) -> None:
        super().__init__(len(cold.timings), warm)
        turns = warm.timings
        pauses_s = [end - start for turn in turns for start, end in pairwise(turn.arrivals_s)]
        cached = [turn.cached_tokens for turn in turns if turn.cached_tokens is not None]
        self.turn_mean_ms = 1000 * fmean(turn.arrivals_s[-1] for turn in turns) if turns else None
        self.longest_pause_ms = 1000 * max(pauses_s) if pauses_s else None  # Between two chunks.
        self.hit_rate = sum(cached) / self.prompt_tokens if cached else None
        self.history_tokens = sum(turn.prompt_tokens for turn in cold.timings) // self.concurrency
        self.num_short_replies = sum(turn.is_short for turn in turns)
        # Those with no chunk of their own: held by a parser, or drafted.
        self.num_bundled_tokens = sum(max(0, t.output_tokens - len(t.arrivals_s)) for t in turns)


def _percentile_ms(times_s: list[float], percent: int) -> float | None:
    if len(times_s) < 2:  # Too few for `quantiles`.
        return 1000 * times_s[0] if times_s else None
    return 1000 * quantiles(times_s, n=100, method="inclusive")[percent - 1]


def format_json(results: list[LevelResult]) -> str:
    return json.dumps([vars(result) for result in results], indent=2)


def format_table(results: list[LevelResult]) -> str:
    rows = [_table_row(result) for result in results]
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
    lines = ["  ".join(name.rjust(width) for name, width in widths.items())]
    lines += ["  ".join(row[name].rjust(width) for name, width in widths.items()) for row in rows]
    lines += [note for result in results for note in _notes(result)]
    return "\n".join(lines)


def _table_row(result: LevelResult) -> dict[str, str]:
    def cell(spec: str, *values: float | None) -> str:
        return "-" if None in values else " / ".join(format(value, spec) for value in values)

    done = result.num_requests - result.num_failed
    lengths = f"{result.prompt_tokens // done} / {result.output_tokens // done}" if done else "-"
    row = {
        "clients": str(result.concurrency),
        "succeeded": f"{done} of {result.num_requests}",
        "tokens in / out": lengths,
        "first token ms p50 / p99": cell(".1f", result.ttft_median_ms, result.ttft_p99_ms),
        "ms per token p50 / p99": cell(".2f", result.tpot_median_ms, result.tpot_p99_ms),
        "tokens/s": f"{result.output_tokens_per_s:.1f}",
    }
    if isinstance(result, SessionsResult):
        row["history"] = str(result.history_tokens)
        row["cache hits"] = cell(".1%", result.hit_rate)
        row["longest pause ms"] = cell(".1f", result.longest_pause_ms)
        row["mean turn ms"] = cell(".1f", result.turn_mean_ms)
    return row


def _notes(result: LevelResult) -> Iterator[str]:
    where = f"At concurrency {result.concurrency},"
    for message, count in result.errors.items():
        yield f"{count} failed at concurrency {result.concurrency}: {message}"
    if result.tokens_per_step:
        yield f"{where} a step with drafts gave {result.tokens_per_step:.2f} tokens."
    if not isinstance(result, SessionsResult):
        return
    if result.hit_rate is None and result.prompt_tokens:
        yield f"{where} the server did not report cached tokens."
    if count := result.num_short_replies:
        yield f"{where} {count} replies ended early, so their turns are too short."
    if count := result.num_bundled_tokens:
        yield f"{where} {count} tokens had no chunk of their own: all times are those of chunks."
