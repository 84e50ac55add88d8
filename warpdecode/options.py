"""Every setting, its default and its flag. Flags that need more than that are in `cli/main.py`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Device = Literal["auto", "cuda", "cpu"]
DType = Literal["auto", "bfloat16", "float32"]
LoadFormat = Literal["auto", "safetensors", "dummy"]
Quantization = Literal["fp8", "mxfp8", "nvfp4", "mxfp4"]
KvCacheDType = Literal["auto", "fp8"]
PrefillActivations = Literal["auto", "bf16"]
MoeKernel = Literal["warp", "grouped"]
# These are vLLM's names, which users paste from model cards.
CallParser = Literal["granite", "hermes", "qwen3_coder", "qwen3_xml"]
ReasoningParser = Literal["deepseek_r1", "qwen3"]

# A CPU takes seconds over a prefill chunk that a GPU does in milliseconds, and streams wait for it.
DEFAULT_BATCHED_TOKENS = {"cuda": 8192, "cpu": 512}


def flag(default: T, help: str, *names: str, **details: Any) -> T:
    """A field that a command takes as the flag of its name. The rest is for Typer's `Option`."""
    return field(default=default, metadata={"names": names, "details": {"help": help, **details}})


@dataclass(frozen=True)
class EngineOptions:
    """None means that the engine works the value out from the model and the device."""

    model: Path
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    device: Device = flag("auto", "auto takes a GPU if there is one.", envvar="WARPDECODE_DEVICE")
    dtype: DType = flag("auto", "auto is bfloat16 on a GPU and float32 on the CPU.")
    load_format: LoadFormat = flag("auto", "dummy makes up random weights.")
    moe_kernel: MoeKernel = flag("warp", "grouped decodes through the prefill kernels.")
    max_model_len: int | None = None
    max_num_seqs: int = flag(128, "Sequences that run at once.", min=1, metavar="N")
    max_num_batched_tokens: int | None = None
    max_total_tokens: int | None = flag(
        None, "The KV cache's size. By default, from free memory.", min=1, metavar="N"
    )
    host_cache_gib: float | None = flag(  # For all engines and ranks together.
        None, "Host memory for evicted KV. By default, on with a GPU.", min=0
    )
    num_engines: int = 1  # On this host. They divide the host cache.
    host_share_bytes: float = float("inf")  # An engine's part of what was free before any started.
    gpu_memory_utilization: float = flag(0.92, "The fraction of the card's memory to use.")
    enforce_eager: bool = flag(False, "Use no CUDA graphs.")
    enable_prefix_caching: bool = flag(True, "Reuse the KV of earlier prompts and replies.")
    quantization: Quantization | None = flag(None, "Quantise a BF16 checkpoint while loading.")
    prefill_activations: PrefillActivations = flag("auto", "bf16 never quantises activations.")
    kv_cache_dtype: KvCacheDType = flag("auto", "fp8 halves the KV cache.")
    tensor_parallel_size: int = 1
    disable_custom_all_reduce: bool = flag(False, "Sum through NCCL alone.")
    max_draft_tokens: int = flag(  # For one sequence in one step.
        63, "Draft tokens to verify at once. 0 is none.", min=0, max=255, metavar="N"
    )


@dataclass(frozen=True)
class ServerOptions:
    model: Path
    served_model_name: str
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    data_parallel_size: int | None = 1  # None is as many engines as the visible GPUs hold.
    host: str = flag("127.0.0.1", "The address to listen on.", envvar="WARPDECODE_HOST")
    port: int = flag(8000, "0 takes a free one.", envvar="WARPDECODE_PORT", min=0, max=65535)
    chat_template: Path | None = flag(None, "Replaces the checkpoint's template.", metavar="FILE")
    tool_call_parser: CallParser | None = flag(None, "By default, from the template.")
    reasoning_parser: ReasoningParser | None = flag(None, "By default, from the template.")
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    no_api_key: bool = flag(False, "Listen beyond loopback even without a key.", "--no-api-key")
    allowed_origins: tuple[str, ...] = ()  # Besides local pages and editors' web views.
    enable_prefix_caching: bool = True  # Here, of token ids.
    max_queued_requests: int = flag(
        2048, "Sequences that may wait. More get a 503.", min=1, metavar="N"
    )
    # The default is within the 10 s that `docker stop` allows.
    shutdown_timeout: int = flag(8, "For open requests, after SIGTERM.", min=0, metavar="SECONDS")
    model_aliases: tuple[str, ...] = ()  # Further names that /v1/models lists.
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # A request may replace each.
    generation_config: dict[str, Any] = field(default_factory=dict)  # Over the checkpoint's.
    seed: int | None = flag(None, "Seeds the requests that bring no seed.")
