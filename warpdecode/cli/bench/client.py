"""Sends streamed requests to an OpenAI-compatible server, and times their chunks."""

import asyncio
import json
import re
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, NamedTuple

import httpx

Body = dict[str, Any]
_CONNECT_TIMEOUT_S = 10
_SILENCE_TIMEOUT_S = 600
_DRAFT_COUNTER = re.compile(r"^vllm:spec_decode_num_(\w+)_total(?:\{.*\})? (\S+)", re.MULTILINE)


class BenchError(Exception):
    """The benchmark cannot run. The message names the cause and is all that the user sees."""


class Timing(NamedTuple):
    arrivals_s: list[float]  # Of each chunk of the reply, since the request was sent.
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None  # None if the server does not say.
    is_short: bool  # The reply has fewer tokens than were asked for.


class Run(NamedTuple):
    timings: list[Timing]
    errors: Counter[str]
    duration_s: float
    tokens_per_step: float | None = None  # Of a sequence in the steps where it had drafts, if any.


def connect(address: str, api_key: str | None) -> httpx.AsyncClient:
    url = address if "://" in address else f"http://{address}"
    try:
        base_url = httpx.URL(url.rstrip("/").removesuffix("/v1") + "/v1")
        if not 0 <= (base_url.port or 0) < 2**16:
            raise httpx.InvalidURL("the port is out of range")
    except httpx.InvalidURL as error:
        raise BenchError(f"{address} is not a valid URL: {error}") from None
    return httpx.AsyncClient(
        base_url=base_url,
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=httpx.Timeout(_SILENCE_TIMEOUT_S, connect=_CONNECT_TIMEOUT_S),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        event_hooks={"response": [_check_status]},
        trust_env=False,  # A proxy's delays are not the server's.
    )


async def first_model(client: httpx.AsyncClient) -> str:
    response = await client.get("models")
    try:
        return str(response.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise BenchError(f"{response.url} lists no model; name one.") from None


class Load:
    def __init__(self, client: httpx.AsyncClient, model: str, temperature: float | None) -> None:
        self._client = client
        self._fields: Body = {
            "model": model,
            "stream": True,
            "stream_options": {"include_usage": True},
            "ignore_eos": True,
        }
        if temperature is not None:
            self._fields["temperature"] = temperature

    async def probe(self, body: Body) -> None:
        """`ignore_eos` gives replies one length, but a strict server refuses it as unknown."""
        try:
            await self._time(body)
        except BenchError as error:
            if "ignore_eos" not in str(error):
                raise
            del self._fields["ignore_eos"]
            await self._time(body)

    async def run(self, queues: list[list[Body]]) -> Run:
        """A client for each queue sends its next request as soon as its last one ends."""
        timings: list[Timing] = []
        errors: Counter[str] = Counter()

        async def client(queue: list[Body]) -> None:
            while queue:
                try:
                    timings.append(await self._time(queue.pop(0)))
                except (BenchError, httpx.HTTPError) as error:
                    errors[describe(error)] += 1

        before, start = await self._draft_counts(), time.perf_counter()
        await asyncio.gather(*map(client, queues))
        duration_s, new = time.perf_counter() - start, await self._draft_counts() - before
        per_step = 1 + new["accepted_tokens"] / new["drafts"] if before and new["drafts"] else None
        return Run(timings, errors, duration_s, per_step)

    async def _draft_counts(self) -> Counter[str]:
        """The counters of speculation, summed over engines. Empty if they cannot be read."""
        counts, url = Counter[str](), self._client.base_url.join("../metrics")
        with suppress(BenchError, httpx.HTTPError, ValueError, OverflowError):
            response = await self._client.get(url, timeout=_CONNECT_TIMEOUT_S)
            for name, value in _DRAFT_COUNTER.findall(response.text):
                counts[name] += int(float(value))
        return counts

    async def _time(self, body: Body) -> Timing:
        """Chunks give the times and usage the counts: a chunk may hold no text, or many tokens."""
        arrivals_s = []
        usage: Body = {}
        finish_reason = None
        route = "chat/completions" if "messages" in body else "completions"
        start = time.perf_counter()
        async with self._client.stream("POST", route, json=self._fields | body) as response:
            async for chunk in _chunks(response):
                usage = chunk.get("usage") or usage
                if chunk.get("choices") and _is_output(chunk) and not finish_reason:
                    arrivals_s.append(time.perf_counter() - start)
                    finish_reason = chunk["choices"][0].get("finish_reason")
        if not finish_reason:
            raise BenchError("The stream ended without a finish reason.")
        match usage:
            case {"prompt_tokens": int(prompt), "completion_tokens": int(output)}:
                cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
                return Timing(arrivals_s, prompt, output, cached, output < body["max_tokens"])
        raise BenchError("The server reported no usage, so its tokens cannot be counted.")


def _is_output(chunk: Body) -> bool:
    """A chat opens with a chunk that has only the role, which may come before the prefill."""
    choice = chunk["choices"][0]
    filled = [key for key, value in (choice.get("delta") or {}).items() if value]
    return not chunk.get("keep_alive") and (filled != ["role"] or bool(choice.get("finish_reason")))


async def _check_status(response: httpx.Response) -> None:
    if response.status_code != 200:
        await response.aread()
        try:
            detail = response.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):
            detail = " ".join(response.text.split())[:300]
        raise BenchError(f"{response.url} answered {response.status_code}: {detail}")


async def _chunks(response: httpx.Response) -> AsyncIterator[Body]:
    """Splits bytes, since httpx's `aiter_lines` also breaks a line at U+2028 and U+0085."""
    pending = b""
    async for received in response.aiter_bytes():
        *lines, pending = (pending + received).replace(b"\r", b"\n").split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                yield _parse_chunk(data)


def _parse_chunk(data: bytes) -> Body:
    with suppress(ValueError):
        match json.loads(data):
            case {"error": {"message": message}} | {"error": str(message)}:
                raise BenchError(f"The stream failed: {message}")
            case dict(chunk):
                return chunk
    raise BenchError("The stream held an event that is not a JSON object.")


def describe(error: Exception) -> str:
    return str(error) or type(error).__name__  # httpx's timeouts have no message.
