"""Runs each level of concurrency, with unrelated prompts or with a coding agent's sessions."""

import asyncio
import math
import random
from dataclasses import dataclass

import httpx

from warpdecode.cli.bench.client import BenchError, Body, Load, connect, describe, first_model
from warpdecode.cli.bench.results import LevelResult, SessionsResult
from warpdecode.cli.bench.sessions import SYSTEM_TOKENS, Sessions
from warpdecode.options import flag

_WARM_UP_TOKENS = 8

# After a space, each of these is one token in the common vocabularies.
_WORDS = """
    the of and to in is that for it as with was on be by at this have from or one had not but what
    all were when we there can an your which their said if do will each about how up out them then
    she many some so these would other into has more her two like him see time could no make than
    first been its who now people my made over did down only way find use may water long little
"""


@dataclass(frozen=True)
class BenchOptions:
    url: str
    model: str | None = flag(None, "By default, the first that the server lists.")
    concurrency: tuple[int, ...] = (1,)
    num_requests: int | None = flag(
        None, "For each run. By default four a client, at least 8.", min=1, metavar="N"
    )
    prompt_tokens: int = flag(1024, "About how long each prompt is.", min=1, metavar="N")
    max_tokens: int = flag(256, "How long each reply is.", min=1, metavar="N")
    api_key: str | None = flag(None, "Sent as a bearer token.", envvar="WARPDECODE_API_KEY")
    temperature: float | None = flag(None, "By default, the server's own.", min=0)
    # A repeated seed lets a prefix cache help.
    seed: int | None = flag(None, "Repeats the prompts. By default they are new.")
    agents: bool = False  # Replay sessions. The next two then replace the counts of a plain run.
    history_tokens: int = flag(
        24_000, "Of the first prompt, roughly.", min=SYSTEM_TOKENS, max=2**20, metavar="N"
    )
    turns: int = flag(10, "Timed in a session.", min=1, max=1000)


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


async def _run(options: BenchOptions) -> list[LevelResult]:
    async with connect(options.url, options.api_key) as client:
        try:
            load = Load(client, options.model or await first_model(client), options.temperature)
            return await (_run_sessions if options.agents else _run_prompts)(load, options)
        except httpx.HTTPError as error:
            raise BenchError(f"No answer from {client.base_url}: {describe(error)}") from None


async def _run_prompts(load: Load, options: BenchOptions) -> list[LevelResult]:
    rng = random.Random(options.seed)

    def bodies(count: int, max_tokens: int) -> list[Body]:
        prompts = (rng.choices(_WORDS.split(), k=options.prompt_tokens) for _ in range(count))
        return [{"prompt": " " + " ".join(words), "max_tokens": max_tokens} for words in prompts]

    await load.probe(*bodies(1, max_tokens=1))
    results = []
    for level in options.concurrency:  # Its clients share one queue.
        await load.run([bodies(level, min(options.max_tokens, _WARM_UP_TOKENS))] * level)
        queue = bodies(options.num_requests or max(8, 4 * level), options.max_tokens)
        results.append(LevelResult(level, await load.run([queue] * level)))
    return results


async def _run_sessions(load: Load, options: BenchOptions) -> list[LevelResult]:
    sessions = Sessions(random.Random(options.seed))
    await load.probe(sessions.opening())
    results: list[LevelResult] = []
    for level in options.concurrency:
        queues = [sessions.session(options.history_tokens, options.turns) for _ in range(level)]
        # Every history is prefilled first, or a timed turn would wait for another's cold one.
        cold = await load.run([[q.pop(0) | {"max_tokens": _WARM_UP_TOKENS}] for q in queues])
        if cold.errors:
            raise BenchError(next(iter(cold.errors)))
        results.append(SessionsResult(cold, await load.run(queues)))
    return results
