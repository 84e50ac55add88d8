"""Sums up the timings of a run, and prints them as a table or as JSON."""

import json
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import pairwise

from warpdecode.cli.bench.client import Run


@dataclass(frozen=True, slots=True)
class LevelResult:
    """One concurrency level. The figures cover the requests that succeeded, or are None."""

    concurrency: int
    num_requests: int
    num_failed: int
    errors: dict[str, int]  # How many requests failed with each message.
    duration_s: float
    prompt_tokens: int  # Both counts are totals, as the server reported them.
    output_tokens: int
    output_tokens_per_s: float
    ttft_median_ms: float | None  # Time to first token.
    ttft_p99_ms: float | None
    tpot_median_ms: float | None  # A request's mean time per output token after the first.
    tpot_p99_ms: float | None
    tokens_per_step: float | None  # With drafts, by the server's counters: others' requests too.


@dataclass(frozen=True, slots=True)
class SessionsResult(LevelResult):
    """A request is a turn. Only `history_tokens` covers a session's first, cold one."""

    turn_mean_ms: float | None
    longest_pause_ms: float | None  # Between two chunks of a reply.
    hit_rate: float | None  # Cached tokens over prompt tokens.
    history_tokens: int  # The cold turns' mean prompt.
    num_short_replies: int
    num_bundled_tokens: int  # Those with no chunk of their own: held by a parser, or drafted.


def summarize(concurrency: int, run: Run) -> LevelResult:
    timings, errors, duration_s, tokens_per_step = run
    ttft_s = [timing.arrivals_s[0] for timing in timings]
    streams = [(t.arrivals_s, t.output_tokens) for t in timings if len(t.arrivals_s) > 1]
    tpot_s = [(times[-1] - times[0]) / (n - 1) for times, n in streams if n > 1]
    output_tokens = sum(timing.output_tokens for timing in timings)
    return LevelResult(
        concurrency=concurrency,
        num_requests=len(timings) + errors.total(),
        num_failed=errors.total(),
        errors=dict(errors),
        duration_s=duration_s,
        prompt_tokens=sum(timing.prompt_tokens for timing in timings),
        output_tokens=output_tokens,
        output_tokens_per_s=output_tokens / duration_s,
        ttft_median_ms=_percentile_ms(ttft_s, 50),
        ttft_p99_ms=_percentile_ms(ttft_s, 99),
        tpot_median_ms=_percentile_ms(tpot_s, 50),
        tpot_p99_ms=_percentile_ms(tpot_s, 99),
        tokens_per_step=tokens_per_step,
    )


def summarize_turns(cold: Run, warm: Run) -> SessionsResult:
    level, turns = summarize(len(cold.timings), warm), warm.timings
    pauses_s = [end - start for turn in turns for start, end in pairwise(turn.arrivals_s)]
    cached = [turn.cached_tokens for turn in turns if turn.cached_tokens is not None]
    return SessionsResult(
        **asdict(level),
        turn_mean_ms=1000 * statistics.fmean(t.arrivals_s[-1] for t in turns) if turns else None,
        longest_pause_ms=1000 * max(pauses_s) if pauses_s else None,
        hit_rate=sum(cached) / level.prompt_tokens if cached else None,
        history_tokens=sum(turn.prompt_tokens for turn in cold.timings) // level.concurrency,
        num_short_replies=sum(turn.is_short for turn in turns),
        num_bundled_tokens=sum(max(0, t.output_tokens - len(t.arrivals_s)) for t in turns),
    )


def _percentile_ms(times_s: list[float], percent: int) -> float | None:
    if len(times_s) < 2:  # Too few for `quantiles`.
        return 1000 * times_s[0] if times_s else None
    return 1000 * statistics.quantiles(times_s, n=100, method="inclusive")[percent - 1]


def format_json(results: list[LevelResult]) -> str:
    return json.dumps([asdict(result) for result in results], indent=2)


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
