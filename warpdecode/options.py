"""Every setting and its default."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Device = Literal["auto", "cuda", "cpu"]
DType = Literal["auto", "bfloat16", "float32"]
LoadFormat = Literal["auto", "safetensors", "dummy"]
Quantization = Literal["fp8", "mxfp8", "nvfp4", "mxfp4"]
KvCacheDType = Literal["auto", "fp8"]
MoeKernel = Literal["warp", "grouped"]

# A CPU takes seconds over a prefill chunk that a GPU does in milliseconds, and streams wait for it.
DEFAULT_BATCHED_TOKENS = {"cuda": 8192, "cpu": 512}


@dataclass(frozen=True)
class EngineOptions:
    """None means that the engine works the value out from the model and the device."""

    model: Path
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    device: Device = "auto"
    dtype: DType = "auto"
    load_format: LoadFormat = "auto"
    moe_kernel: MoeKernel = "warp"
    max_model_len: int | None = None
    max_num_seqs: int = 128
    max_num_batched_tokens: int | None = None
    max_total_tokens: int | None = None
    host_cache_gib: float | None = None  # For all engines and ranks together.
    num_engines: int = 1  # On this host. They divide the host cache.
    gpu_memory_utilization: float = 0.92
    enforce_eager: bool = False
    enable_prefix_caching: bool = True
    quantization: Quantization | None = None
    kv_cache_dtype: KvCacheDType = "auto"
    tensor_parallel_size: int = 1
    disable_custom_all_reduce: bool = False
    max_draft_tokens: int = 63  # For one sequence in one step. 0 turns speculation off.


@dataclass(frozen=True)
class ServerOptions:
    model: Path
    served_model_name: str
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    data_parallel_size: int | None = 1  # None is as many engines as the visible GPUs hold.
    host: str = "127.0.0.1"
    port: int = 8000
    chat_template: Path | None = None
    tool_call_parser: str | None = None  # None goes by the template, for this and the next.
    reasoning_parser: str | None = None
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    no_api_key: bool = False  # The server is meant to be reached from elsewhere without a key.
    allowed_origins: tuple[str, ...] = ()  # Besides local pages and editors' web views.
    enable_prefix_caching: bool = True  # Here, of token ids.
    max_queued_requests: int = 2048
    shutdown_timeout_s: int = 8  # Within the 10 s that `docker stop` allows.
    model_aliases: tuple[str, ...] = ()  # Further names that /v1/models lists.
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # A request may replace each.
    generation_config: dict[str, Any] = field(default_factory=dict)  # Over the checkpoint's.
    seed: int | None = None  # Of the seeds for requests that bring none.
