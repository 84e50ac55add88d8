"""A load generator for any server with OpenAI's streamed `/v1/completions`."""

import asyncio
import json
import math
import random
import statistics
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass
from typing import Any

import httpx

_CONNECT_TIMEOUT_S = 10
_SILENCE_TIMEOUT_S = 600
_WARM_UP_TOKENS = 8

# After a space, each of these is one token in the common vocabularies.
_WORDS = """
    the of and to in is that for it as with was on be by at this have from or one had not but what
    all were when we there can an your which their said if do will each about how up out them then
    she many some so these would other into has more her two like him see time could no make than
    first been its who now people my made over did down only way find use may water long little
"""


class BenchError(Exception):
    """The benchmark cannot run. The message names the cause and is all that the user sees."""


@dataclass(frozen=True)
class BenchOptions:
    url: str
    model: str | None = None  # None takes the first that the server lists.
    concurrency: tuple[int, ...] = (1,)
    num_requests: int | None = None  # For each level. None sends four for each client, 8 at least.
    prompt_tokens: int = 1024
    max_tokens: int = 256
    api_key: str | None = None
    temperature: float | None = None  # None leaves it to the server.
    seed: int | None = None  # Of the prompts. A repeated seed lets a prefix cache help.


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


@dataclass(frozen=True, slots=True)
class _Timing:
    first_token_s: float
    last_token_s: float
    prompt_tokens: int
    output_tokens: int


def run_bench(options: BenchOptions) -> list[LevelResult]:
    """Raises `BenchError` if a first request fails. Later failures are counted in the results."""
    if options.num_requests is not None and options.num_requests < max(options.concurrency):
        raise BenchError(
            f"{options.num_requests} requests cannot keep {max(options.concurrency)} clients busy."
        )
    if options.temperature is not None and not math.isfinite(options.temperature):
        raise BenchError("The temperature must be a finite number.")
    if options.api_key and not (options.api_key.isascii() and options.api_key.isprintable()):
        raise BenchError("The API key must be printable ASCII.")
    return asyncio.run(_run(options))


def format_json(results: list[LevelResult]) -> str:
    return json.dumps([asdict(result) for result in results], indent=2)


def format_table(results: list[LevelResult]) -> str:
    rows = [_table_row(result) for result in results]
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
    lines = ["  ".join(name.rjust(width) for name, width in widths.items())]
    lines += ["  ".join(row[name].rjust(width) for name, width in widths.items()) for row in rows]
    lines += [
        f"{count} failed at concurrency {result.concurrency}: {message}"
        for result in results
        for message, count in result.errors.items()
    ]
    return "\n".join(lines)


def _table_row(result: LevelResult) -> dict[str, str]:
    def pair(first: float | None, second: float | None, digits: int) -> str:
        return "-" if first is None else f"{first:.{digits}f} / {second:.{digits}f}"

    done = result.num_requests - result.num_failed
    lengths = f"{result.prompt_tokens // done} / {result.output_tokens // done}" if done else "-"
    return {
        "clients": str(result.concurrency),
        "succeeded": f"{done} of {result.num_requests}",
        "tokens in / out": lengths,
        "first token ms p50 / p99": pair(result.ttft_median_ms, result.ttft_p99_ms, 1),
        "ms per token p50 / p99": pair(result.tpot_median_ms, result.tpot_p99_ms, 2),
        "tokens/s": f"{result.output_tokens_per_s:.1f}",
    }


async def _run(options: BenchOptions) -> list[LevelResult]:
    async with _client(options) as client:
        try:
            load = _Load(client, options, options.model or await _first_model(client))
            await load.probe()
        except httpx.HTTPError as error:
            raise BenchError(f"No answer from {client.base_url}: {_describe(error)}") from None
        results = []
        for level in options.concurrency:
            await load.run(level, level, min(options.max_tokens, _WARM_UP_TOKENS))
            num_requests = options.num_requests or max(8, 4 * level)
            results.append(await load.run(level, num_requests, options.max_tokens))
        return results


def _client(options: BenchOptions) -> httpx.AsyncClient:
    url = options.url if "://" in options.url else f"http://{options.url}"
    try:
        base_url = httpx.URL(url.rstrip("/").removesuffix("/v1") + "/v1")
        if not 0 <= (base_url.port or 0) < 2**16:
            raise httpx.InvalidURL("the port is out of range")
    except httpx.InvalidURL as error:
        raise BenchError(f"{options.url} is not a valid URL: {error}") from None
    return httpx.AsyncClient(
        base_url=base_url,
        headers={"Authorization": f"Bearer {options.api_key}"} if options.api_key else None,
        timeout=httpx.Timeout(_SILENCE_TIMEOUT_S, connect=_CONNECT_TIMEOUT_S),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        trust_env=False,  # A proxy's delays are not the server's.
    )


async def _first_model(client: httpx.AsyncClient) -> str:
    response = await client.get("models")
    await _check_status(response)
    try:
        return str(response.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise BenchError(f"{response.url} lists no model; name one.") from None


class _Load:
    def __init__(self, client: httpx.AsyncClient, options: BenchOptions, model: str) -> None:
        self._client = client
        self._prompt_tokens = options.prompt_tokens
        self._random = random.Random(options.seed)
        self._fields: dict[str, Any] = {
            "model": model,
            "stream": True,
            "stream_options": {"include_usage": True},
            "ignore_eos": True,
        }
        if options.temperature is not None:
            self._fields["temperature"] = options.temperature

    async def probe(self) -> None:
        """`ignore_eos` gives replies one length, but a strict server refuses it as unknown."""
        try:
            await self._time(self._body(max_tokens=1))
        except BenchError as error:
            if "ignore_eos" not in str(error):
                raise
            del self._fields["ignore_eos"]
            await self._time(self._body(max_tokens=1))

    async def run(self, concurrency: int, num_requests: int, max_tokens: int) -> LevelResult:
        """Each client sends its next request as soon as its last one ends."""
        bodies = [self._body(max_tokens) for _ in range(num_requests)]
        timings: list[_Timing] = []
        errors: Counter[str] = Counter()

        async def client() -> None:
            while bodies:
                try:
                    timings.append(await self._time(bodies.pop()))
                except (BenchError, httpx.HTTPError) as error:
                    errors[_describe(error)] += 1

        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(concurrency)))
        return _summarize(concurrency, timings, errors, time.perf_counter() - start)

    def _body(self, max_tokens: int) -> dict[str, Any]:
        words = self._random.choices(_WORDS.split(), k=self._prompt_tokens)
        return {**self._fields, "prompt": " " + " ".join(words), "max_tokens": max_tokens}

    async def _time(self, body: dict[str, Any]) -> _Timing:
        """Chunks give the times and usage the counts: a chunk may hold no text, or many tokens."""
        arrivals_s = []
        usage = finish_reason = None
        start = time.perf_counter()
        async with self._client.stream("POST", "completions", json=body) as response:
            await _check_status(response)
            async for chunk in _chunks(response):
                usage = chunk.get("usage") or usage
                if chunk.get("choices") and not chunk.get("keep_alive") and not finish_reason:
                    arrivals_s.append(time.perf_counter() - start)
                    finish_reason = chunk["choices"][0].get("finish_reason")
        if not finish_reason:
            raise BenchError("The stream ended without a finish reason.")
        match usage:
            case {"prompt_tokens": int(prompt_tokens), "completion_tokens": int(output_tokens)}:
                return _Timing(arrivals_s[0], arrivals_s[-1], prompt_tokens, output_tokens)
        raise BenchError("The server reported no usage, so its tokens cannot be counted.")


async def _check_status(response: httpx.Response) -> None:
    if response.status_code != 200:
        await response.aread()
        try:
            detail = response.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):
            detail = " ".join(response.text.split())[:300]
        raise BenchError(f"{response.url} answered {response.status_code}: {detail}")


async def _chunks(response: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    """Splits bytes, since httpx's `aiter_lines` also breaks a line at U+2028 and U+0085."""
    pending = b""
    async for received in response.aiter_bytes():
        *lines, pending = (pending + received).replace(b"\r", b"\n").split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                yield _parse_chunk(data)


def _parse_chunk(data: bytes) -> dict[str, Any]:
    try:
        chunk = json.loads(data)
    except ValueError:
        chunk = None
    match chunk:
        case {"error": {"message": message}} | {"error": str(message)}:
            raise BenchError(f"The stream failed: {message}")
        case dict():
            return chunk
    raise BenchError("The stream held an event that is not a JSON object.")


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__  # httpx's timeouts have no message.


def _summarize(
    concurrency: int, timings: list[_Timing], errors: Counter[str], duration_s: float
) -> LevelResult:
    ttft = _median_and_p99_ms([timing.first_token_s for timing in timings])
    tpot = _median_and_p99_ms(
        [
            (timing.last_token_s - timing.first_token_s) / (timing.output_tokens - 1)
            for timing in timings
            if timing.output_tokens > 1
        ]
    )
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
        ttft_median_ms=ttft[0],
        ttft_p99_ms=ttft[1],
        tpot_median_ms=tpot[0],
        tpot_p99_ms=tpot[1],
    )


def _median_and_p99_ms(times_s: list[float]) -> tuple[float, float] | tuple[None, None]:
    if not times_s:
        return None, None
    if len(times_s) == 1:
        return 1000 * times_s[0], 1000 * times_s[0]
    percentiles = statistics.quantiles(times_s, n=100, method="inclusive")
    return 1000 * percentiles[49], 1000 * percentiles[98]
