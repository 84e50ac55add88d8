"""The Prometheus series. One named `vllm:` means what it does in vLLM, so its dashboards work."""

from collections.abc import Callable, Iterator

from fastapi import Response
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from warpdecode.protocol import EngineStats

_SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 2.5, 5, 7.5)]
_TOKENS = [step * 10.0**power for power in range(6) for step in (1, 2, 5)]
_DRAFTS = "vllm:spec_decode_num"


class Metrics(Collector):
    def __init__(self, model_name: str, stats: Callable[[], EngineStats]) -> None:
        self._model_name, self._stats = model_name, stats
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, cached or not.")
        self.generation_tokens = self._counter("generation_tokens", "Tokens generated.")
        self.cache_queries = self._counter("prefix_cache_queries", "Prompt tokens looked up.")
        self.cache_hits = self._counter("prefix_cache_hits", "Prompt tokens found in the cache.")
        self.first_token_s = self._histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _SECONDS
        )
        self.inter_token_s = self._histogram(
            "inter_token_latency_seconds", "From one token to the next.", _SECONDS
        )
        self.request_s = self._histogram(
            "e2e_request_latency_seconds", "From arrival to the last token.", _SECONDS
        )
        self.prompt_length = self._histogram("request_prompt_tokens", "Prompt lengths.", _TOKENS)
        self.reply_length = self._histogram("request_generation_tokens", "Reply lengths.", _TOKENS)
        ended = Counter(
            "vllm:request_success",
            "Sequences that have ended.",
            ["model_name", "finished_reason"],
            registry=self._registry,
        )
        reasons = ("stop", "length", "abort", "error")
        self.ended = {reason: ended.labels(model_name, reason) for reason in reasons}
        self._responses = Counter(
            "warpdecode:http_responses",
            "Responses, apart from probes.",
            ["model_name", "status"],
            registry=self._registry,
        )

    def count_response(self, status: int) -> None:
        self._responses.labels(self._model_name, str(status)).inc()

    async def scrape(self) -> Response:
        """The Prometheus series."""
        return Response(generate_latest(self._registry), media_type="text/plain; version=0.0.4")

    def collect(self) -> Iterator[Metric]:
        """The engine's own counts, read only when someone asks."""
        stats = self._stats()
        num_pages = stats.num_used_pages + stats.num_cached_pages + stats.num_empty_pages
        usage = stats.num_used_pages / max(num_pages, 1)
        for name, meaning, value in [
            ("vllm:num_requests_running", "Sequences in the batch.", stats.num_running),
            ("vllm:num_requests_waiting", "Sequences in the queue.", stats.num_waiting),
            ("vllm:kv_cache_usage_perc", "The share of KV pages in use, 0 to 1.", usage),
            ("vllm:num_preemptions_total", "Sequences set back.", stats.num_preemptions),
            (f"{_DRAFTS}_drafts_total", "Drafts verified.", stats.num_drafts),
            (f"{_DRAFTS}_draft_tokens_total", "Tokens in drafts.", stats.num_draft_tokens),
            (f"{_DRAFTS}_accepted_tokens_total", "Right draft tokens.", stats.num_accepted_tokens),
            ("warpdecode:kv_pages_used", "Pages that sequences hold.", stats.num_used_pages),
            ("warpdecode:kv_pages_cached", "Pages kept for their prefix.", stats.num_cached_pages),
            ("warpdecode:kv_pages_empty", "Pages that hold nothing.", stats.num_empty_pages),
        ]:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(name, meaning, labels=["model_name"])
            family.add_metric([self._model_name], value)
            yield family

    def _counter(self, name: str, meaning: str) -> Counter:
        series = Counter(f"vllm:{name}", meaning, ["model_name"], registry=self._registry)
        return series.labels(self._model_name)

    def _histogram(self, name: str, meaning: str, buckets: list[float]) -> Histogram:
        series = Histogram(
            f"vllm:{name}", meaning, ["model_name"], registry=self._registry, buckets=buckets
        )
        return series.labels(self._model_name)
