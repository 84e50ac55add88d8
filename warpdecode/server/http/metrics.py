"""The Prometheus series. One named `vllm:` means what it does in vLLM, so its dashboards work."""

from collections.abc import Callable, Iterator
from functools import partial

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
        self._model_name, self.stats = model_name, stats
        self.registry = CollectorRegistry()
        counter = partial(Counter, registry=self.registry)
        seconds = partial(Histogram, registry=self.registry, buckets=_SECONDS)
        tokens = partial(Histogram, registry=self.registry, buckets=_TOKENS)
        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached or not.")
        self.generation_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        self.cache_queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked up.")
        self.cache_hits = counter("vllm:prefix_cache_hits", "Prompt tokens found in the cache.")
        self.first_token_s = seconds(
            "vllm:time_to_first_token_seconds", "From arrival to the first token."
        )
        self.inter_token_s = seconds(
            "vllm:inter_token_latency_seconds", "From one token to the next."
        )
        self.request_s = seconds(
            "vllm:e2e_request_latency_seconds", "From arrival to the last token."
        )
        self.queue_s = seconds("vllm:request_queue_time_seconds", "Until its first step.")
        self.prefill_s = seconds("vllm:request_prefill_time_seconds", "Then to its first token.")
        self.decode_s = seconds("vllm:request_decode_time_seconds", "From first to last token.")
        self.token_s = seconds(
            "vllm:request_time_per_output_token_seconds", "A reply's mean, after its first token."
        )
        self.longest_reply = tokens("vllm:request_max_num_generation_tokens", "Among choices.")
        self.prompt_length = tokens("vllm:request_prompt_tokens", "Prompt lengths.")
        self.reply_length = tokens("vllm:request_generation_tokens", "Reply lengths.")
        self.ended = counter("vllm:request_success", "Sequences that ended.", ["finished_reason"])
        for reason in ("stop", "length", "abort", "error"):
            self.ended.labels(reason)  # So that each shows from the start, as 0.
        self.responses = counter("warpdecode:http_responses", "Responses, less probes.", ["status"])

    async def scrape(self) -> Response:
        """The Prometheus series."""
        return Response(generate_latest(self), media_type="text/plain; version=0.0.4")

    def collect(self) -> Iterator[Metric]:
        for family in (*self._engine_counts(), *self.registry.collect()):
            for sample in family.samples:
                sample.labels["model_name"] = self._model_name
            yield family

    def _engine_counts(self) -> Iterator[Metric]:
        """They are read only when someone asks."""
        stats = self.stats()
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
            ("warpdecode:kv_pages_host", "Pages in host memory.", stats.num_host_pages),
            ("warpdecode:kv_pages_restored_total", "Pages brought back.", stats.num_restored_pages),
        ]:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield kind(name, meaning, value)
