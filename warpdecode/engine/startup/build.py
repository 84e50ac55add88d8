"""Builds an engine from options: cheap checks first, then weights, warm-up, KV cache and graphs."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from warpdecode.engine.engine import Engine
from warpdecode.engine.masks.grammar import Grammars
from warpdecode.engine.plan import PAGE_SIZE
from warpdecode.engine.process.group import join_group, own_device
from warpdecode.engine.process.pipes import NO_PEERS, RankPipes
from warpdecode.engine.runner.runner import Runner
from warpdecode.engine.scheduler.prefix_cache import KVCacheManager
from warpdecode.engine.scheduler.scheduler import Scheduler
from warpdecode.engine.scheduler.snapshots import HybridCacheManager
from warpdecode.engine.speculative.policy import SPEEDS, Speculator, StepCosts
from warpdecode.engine.startup.activations import choose_activations
from warpdecode.engine.startup.all_reduce import choose_all_reduce
from warpdecode.engine.startup.device import choose_device, choose_kernels, describe
from warpdecode.engine.startup.kernel_check import check_kernels, precompile, startup_steps
from warpdecode.engine.startup.memory import MemoryBudget, gib
from warpdecode.engine.startup.warmup import warm_up
from warpdecode.files import tokenizer_file
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.model.config import ModelConfig, load_config, require_divisible
from warpdecode.model.load import Loader, target_format
from warpdecode.model.parallel import Rank
from warpdecode.model.rotary import rotary_table
from warpdecode.model.streams import model_class
from warpdecode.model.transformer import Weights
from warpdecode.options import DEFAULT_BATCHED_TOKENS, EngineOptions
from warpdecode.protocol import EngineInfo, StartupError
from warpdecode.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


def start_engine(
    options: EngineOptions, fetch: Callable[[], object] | None = None, peers: RankPipes = NO_PEERS
) -> Engine:
    """`fetch` brings the weights into the model's folder. It runs once they are known to fit.

    Every rank calls this at once. Then rank 0 steps its engine, and the others' runners follow.
    """
    config = load_config(options.model, options.hf_overrides)
    rank = Rank(peers.rank, options.tensor_parallel_size)
    require_divisible(config, rank.size)
    context = _wanted_context(config, options)
    device = own_device(choose_device(options.device), rank)
    kernels = choose_kernels(config, device, options)
    max_step_tokens = options.max_num_batched_tokens or DEFAULT_BATCHED_TOKENS[device.type]
    num_slots = min(options.max_num_seqs, max_step_tokens)
    max_rows_with_drafts = _max_rows_with_drafts(options, num_slots, max_step_tokens)
    if max_rows_with_drafts < 2:
        config = replace(config, has_draft_head=False)
    budget = MemoryBudget(device, options, rank, config.has_draft_head)
    join_group(device, rank, peers)
    if rank.size > 1 and device.type == "cuda":
        is_disabled = options.disable_custom_all_reduce
        rank = choose_all_reduce(rank, config.hidden_size, device, is_disabled)
    budget.require_host_cache()  # Before any download.
    fetch_once = partial(peers.from_leader, fetch) if fetch else None
    try:
        loader = Loader(config, kernels.dtype, target_format(config, options.quantization), rank)
        weights = _weights(loader, options, budget, fetch_once)
        rotary = rotary_table(config, max(context, max_step_tokens), device)
        fp8_cache = options.kv_cache_dtype == "fp8"
        model = model_class(config)(config, weights, rotary, kernels, fp8_cache, rank)
        runner = Runner(model, num_slots, max_rows_with_drafts)
        if not isinstance(kernels, ReferenceKernels):
            with kernels.explaining_errors():
                _prepare_kernels(runner, max_step_tokens, options.prefill_activations == "auto")
        bytes_per_token = runner.cache.nbytes // PAGE_SIZE
        if state_tokens := runner.num_state_pages * PAGE_SIZE:
            logger.info("A state or a snapshot takes %d tokens of the KV cache.", state_tokens)
        num_pages = budget.num_pages(bytes_per_token, context, num_slots, runner.num_state_pages)
        capacity = min(num_pages * PAGE_SIZE, options.max_total_tokens or num_pages * PAGE_SIZE)
        context = _context_that_fits(context, capacity, options, budget.head_advice)
        num_pages += runner.num_state_pages
        host = budget.host_cache(bytes_per_token * PAGE_SIZE, num_pages)
        if num_rows := host.num_rows:
            logger.info("The host cache holds up to %d more tokens.", num_rows * PAGE_SIZE)
        runner.allocate(num_pages, num_rows)
        if device.type == "cuda" and not options.enforce_eager:
            runner.capture(max_step_tokens)
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise StartupError(
            f"The {describe(device)} ran out of memory during start-up. Lower --max-num-seqs or "
            f"--max-num-batched-tokens, or use a smaller model.{budget.head_advice}"
        ) from None
    if rank.index == 0:
        runner.followers = peers
    info = EngineInfo(context, config.vocab_size, capacity, describe(device), _kernel_path(runner))
    manager = HybridCacheManager if runner.states else KVCacheManager
    cache = manager(num_pages, options.enable_prefix_caching, runner.num_state_pages, host)
    grammars = Grammars(tokenizer_file(options.model, "tokenizer.json"), config.vocab_size)
    scheduler = Scheduler(cache, num_slots, max_step_tokens, has_head=bool(runner.head))
    speculator = None
    if max_rows_with_drafts:
        costs = StepCosts(model, SPEEDS[device.type])
        speculator = Speculator(costs, options.max_draft_tokens, max_rows_with_drafts)
    return Engine(info, scheduler, runner, grammars, speculator)


def _prepare_kernels(runner: Runner, max_step_tokens: int, may_quantize: bool) -> None:
    logger.info("Compiling, checking and warming up the kernels.")
    precompile(runner, max_step_tokens)
    check_kernels(runner, max_step_tokens)
    if may_quantize:
        prompts = startup_steps(runner, max_step_tokens).dense
        runner.model = choose_activations(runner.model, prompts)
    torch.cuda.empty_cache()  # The KV cache takes what is left after the warm-up's peak alone.
    warm_up(runner, max_step_tokens)


def _max_rows_with_drafts(options: EngineOptions, num_slots: int, max_step_tokens: int) -> int:
    """Drafts fill the rows that a full batch would have, or those of one longest draft."""
    if not options.max_draft_tokens:
        return 0
    return min(max(num_slots, 1 + options.max_draft_tokens), max_step_tokens)


def _kernel_path(runner: Runner) -> str:
    model = runner.model
    path = f"{model.kernels.name}, {str(model.weights.embedding.dtype).removeprefix('torch.')}"
    path += ", CUDA graphs" if runner.graphs else ""
    if formats := model.weights.packed_formats():
        path += f", weights in {' and '.join(formats)}"
    path += ", quantised activations in long prefills" if model.quantized else ""
    path += ", MTP drafts" if runner.head else ""
    path += ", FP8 KV cache" if model.fp8_cache else ""
    return path + (f", {model.rank.size} ranks" if model.rank.size > 1 else "")


def _weights(
    loader: Loader, options: EngineOptions, budget: MemoryBudget, fetch: Callable[[], object] | None
) -> Weights:
    rank, device = loader.rank, budget.device
    placed, num_bytes = budget.place(loader, Loader.weight_bytes)
    each = f", for each of {rank.size} ranks" if rank.size > 1 else ""
    logger.info("Loading about %s of weights on the %s%s.", gib(num_bytes), describe(device), each)
    if options.load_format == "dummy":
        return placed.dummy_weights(device)
    if fetch:
        fetch()
    checkpoint = Checkpoint(options.model)
    placed, _ = budget.place(loader, lambda own: own.verify(checkpoint))
    weights = placed.load_weights(checkpoint, device)
    is_whole = rank.minimum(int(bool(weights.draft)), device)  # A NaN may lie in one shard alone.
    return weights if is_whole else replace(weights, draft=None)


def _wanted_context(config: ModelConfig, options: EngineOptions) -> int:
    context = options.max_model_len or config.max_positions
    if context > config.max_positions:
        raise StartupError(
            f"--max-model-len {context} exceeds the model's {config.max_positions} positions. "
            "To go further, turn YaRN on with --hf-overrides."
        )
    return context


def _context_that_fits(context: int, capacity: int, options: EngineOptions, advice: str) -> int:
    """A lone request must always fit the KV cache, or it would wait for ever."""
    if context <= capacity:
        return context
    if options.max_model_len:
        other = "--max-total-tokens." if options.max_total_tokens else f"the free memory.{advice}"
        raise StartupError(
            f"--max-model-len {context} exceeds the KV cache's {capacity} tokens. "
            f"Lower it, leave it out, or raise {other}"
        )
    logger.info(
        "The KV cache limits the context to %d of the model's %d tokens.", capacity, context
    )
    return capacity
