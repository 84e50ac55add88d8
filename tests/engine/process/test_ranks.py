"""Engines of several ranks over Gloo, against one rank. The cases share four processes."""

import ipaddress
import multiprocessing
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from support.checkpoints import CONFIGS, HYBRIDS, QWEN4, change_tensors, edit_config, write_tiny
from support.driving import (
    GREEDY,
    forced_logits,
    median_error,
    random_tokens,
    replay_on_cpu,
    run,
    tokens_of,
)
from tests.engine.masks.test_grammar import constrained, free
from tests.engine.speculative.test_head import always_drafting
from tests.engine.speculative.test_speculation import assert_same_reply
from tests.engine.test_hybrid import asking, assert_matches_transformers
from tests.weights.test_checkpoints import FIXTURES, FORMAT_OF
from warpdecode.engine.process import group
from warpdecode.engine.process.pipes import NO_PEERS, connect_ranks
from warpdecode.engine.startup import memory
from warpdecode.engine.startup.build import start_engine
from warpdecode.engine.startup.warmup import warm_up
from warpdecode.model import load
from warpdecode.model.config import load_config
from warpdecode.model.parallel import Rank
from warpdecode.options import EngineOptions
from warpdecode.protocol import Request, Sampling, StartupError, ThinkingBudget
from warpdecode.weights.formats import FORMATS, Weight
from warpdecode.weights.quantize import quantize_into

# Four ranks outnumber the 2 KV heads. Widths of 192 and 96 split FP8's blocks of 128, as do the
# heads of 32. The vocabulary, 263, is odd.
SIZES = {"hidden_size": 128, "num_attention_heads": 4}
FAMILIES = {
    "qwen3_moe": SIZES | {"head_dim": 32, "moe_intermediate_size": 384, "num_experts": 4},
    "granitemoe": SIZES | {"intermediate_size": 384, "num_local_experts": 4},
}
SETTINGS = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_algo": "NVFP4"},
}


def store_packed(folder, format):
    """Rewrite the projections and experts, with rows and columns of unequal sizes."""
    changes, suffix = {}, "_scale_inv" if format == "fp8" else "_scale"
    for name, tensor in load_file(folder / "model.safetensors", backend="pread").items():
        if "_proj" not in name and "_linear" not in name:
            continue
        *stack, height, width = tensor.shape
        values = tensor * torch.linspace(0.5, 1, height)[:, None] * torch.linspace(1, 0.5, width)
        weights, blocks = [], FORMATS[format].splitting_at([height])
        for matrix in values.view(-1, height, width):
            weights.append(Weight.empty(blocks, height, width, None, "cpu"))
            quantize_into(weights[-1], matrix)
        parts = {"": [w.data for w in weights], suffix: [w.scales for w in weights]}
        if format == "nvfp4":
            parts["_scale_2"] = [w.row_scales[0] for w in weights]
        changes |= {name + end: torch.stack(p) if stack else p[0] for end, p in parts.items()}
    change_tensors(folder, changes)
    edit_config(folder, quantization_config=SETTINGS[format])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {}
    for family, sizes in FAMILIES.items():
        plain = write_tiny(tmp_path_factory.mktemp(family) / "bf16", family, **sizes)
        folders[family, "bf16"] = plain
        for format in SETTINGS:
            folders[family, format] = shutil.copytree(plain, plain.with_name(format))
            store_packed(folders[family, format], format)
    return folders


def as_rank(job, options, peers):
    try:
        return job(options, peers)
    finally:
        peers.close()
        if dist.is_initialized():
            dist.destroy_process_group()


@pytest.fixture(scope="module")
def on_ranks():
    """Run `job(options, peers)` on every rank at once, and return what each returned."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # So torch is imported once, and not by each rank.
    with context.Pool(4) as pool:

        def start(size, job, folder, **options):
            options = EngineOptions(folder, device="cpu", max_num_seqs=4, **options)
            if size == 1:
                return [job(options, NO_PEERS)]
            options, ranks = replace(options, tensor_parallel_size=size), connect_ranks(size)
            results = [pool.apply_async(as_rank, (job, options, peers)) for peers in ranks]
            results[0].wait(300)
            ranks[0].close()
            return [result.get(30) for result in results]

        yield start


def follow(engine, peers):
    with pytest.raises(EOFError):
        engine.runner.follow(peers)


def leading(scenario, options, peers, with_graphs=False):
    engine = start_engine(options, peers=peers)
    if with_graphs:
        replay_on_cpu(engine)
    return follow(engine, peers) if peers.rank else scenario(engine)


def logits(engine):
    rows = [random_tokens(12, seed, engine.info.vocab_size) for seed in range(2)]
    return forced_logits(engine, rows, 9).numpy()


def both_logits(on_ranks, size, folder, **options):
    job = partial(leading, logits)
    return [torch.tensor(on_ranks(n, job, folder, **options)[0]) for n in (size, 1)]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_ranks_give_the_logits_of_one(on_ranks, models, family, format, size):
    actual, expected = both_logits(on_ranks, size, models[family, format])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("format", ["fp8", "mxfp8", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_quantizing_gives_a_shard_the_values_of_the_whole(on_ranks, models, family, format):
    actual, expected = both_logits(on_ranks, 4, models[family, "bf16"], quantization=format)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", FORMAT_OF)
def test_every_stored_layout_is_sharded(on_ranks, name):
    torch.testing.assert_close(*both_logits(on_ranks, 2, FIXTURES / name), atol=1e-4, rtol=0)


def test_an_fp8_cache_is_sharded(on_ranks, qwen):
    # The median, since a sum in another order may round one cached value the other way.
    assert median_error(*both_logits(on_ranks, 2, qwen, kv_cache_dtype="fp8")) < 1e-5


def busy_day(options, peers):
    engine = start_engine(options, peers=peers)
    with mock.patch.object(engine.runner, "followers", NO_PEERS):  # As a GPU's start-up does.
        warm_up(engine.runner, 4)
    if peers.rank:
        return follow(engine, peers)
    prompt, sampled = random_tokens(40), Sampling(seed=1, frequency_penalty=0.5)
    first = run(
        engine,
        Request("greedy", prompt, 30, GREEDY),
        Request("sampled", random_tokens(28), 30, sampled),
        constrained("grammar"),
        Request("budget", prompt[:5], 9, GREEDY, thinking_budget=ThinkingBudget(4, None, 260)),
        Request("scored", random_tokens(30), 0, num_logprobs=0, score_prompt=True),
    )
    run(engine, Request("warm", prompt, 1, GREEDY))
    [again] = run(engine, Request("again", prompt, 5, GREEDY))
    assert engine.scheduler.num_preemptions and again[0].num_cached_tokens == 32
    scores = [entry.chosen for entry in first[-1][0].prompt_logprobs]
    return [tokens_of(deltas) for deltas in (*first, again)], scores


def test_chunks_preemption_grammars_scores_and_the_prefix_cache_work_alike(on_ranks, qwen):
    sizes = {"max_total_tokens": 112, "max_num_batched_tokens": 16}
    (tokens, scores), (alone, expected) = (on_ranks(n, busy_day, qwen, **sizes)[0] for n in (2, 1))
    assert tokens[3][4] == 260
    assert tokens == alone and scores == pytest.approx(expected, abs=1e-4)


def predicted_replies(engine):
    request = Request("a", random_tokens(20), 40, Sampling(seed=1, presence_penalty=0.5))
    plain = tokens_of(run(engine, request)[0])
    prediction = [*plain[:20], plain[20] ^ 1, *plain[21:]]
    predicted, _ = run(engine, replace(request, prediction=prediction), free())
    return plain, tokens_of(predicted), engine.scheduler.stats


@pytest.mark.parametrize("with_graphs", [False, True])
def test_ranks_verify_drafts_as_one_does(on_ranks, qwen, with_graphs):
    job = partial(leading, predicted_replies, with_graphs=with_graphs)
    (plain, predicted, stats), (alone, *_) = (on_ranks(n, job, qwen)[0] for n in (2, 1))
    assert predicted == plain == alone
    assert 20 <= stats.num_accepted_tokens < stats.num_draft_tokens


def hybrid_turns(engine):
    request = asking(random_tokens(70), 14, Sampling(1e6, seed=1))
    [plain] = run(engine, request)
    prediction = [token ^ (i == 8) for i, token in enumerate(tokens_of(plain))]
    [again] = run(engine, replace(request, prediction=[token % 256 for token in prediction]))
    return request, plain, again, engine.scheduler.stats


@pytest.mark.parametrize(
    ("family", "with_graphs"), [*zip(HYBRIDS + QWEN4, [False, True] * 2, strict=True)]
)
def test_ranks_load_snapshots_and_verify_drafts_on_states(on_ranks, tmp_path, family, with_graphs):
    folder = write_tiny(tmp_path, family)
    job = partial(leading, hybrid_turns, with_graphs=with_graphs)
    request, plain, again, stats = on_ranks(2, job, folder, max_num_batched_tokens=27)[0]
    assert_matches_transformers(folder, request, plain)
    assert_matches_transformers(folder, request, again)
    assert again[0].num_cached_tokens == 32
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens


def drafted_replies(engine):
    plans = always_drafting(engine) if engine.runner.head else []
    replies = run(
        engine,
        asking(random_tokens(30), 28),
        asking(random_tokens(3), 10, Sampling(0.5, seed=1, presence_penalty=0.5)),
        constrained("grammar", "start: /[ -~]{7}/", num_logprobs=1),
    )
    late = {plan.samples_late for plan in plans if plan.is_ahead}
    return replies, late, engine.scheduler.stats


@pytest.mark.parametrize(
    ("family", "with_graphs"), [(HYBRIDS[0], False), (HYBRIDS[0], True), (QWEN4[0], True)]
)
def test_ranks_plan_ahead_of_the_heads_drafts(on_ranks, tmp_path, family, with_graphs):
    folder = write_tiny(tmp_path, family, draft_head="right")
    job = partial(leading, drafted_replies, with_graphs=with_graphs)
    replies, late, stats = on_ranks(2, job, folder, max_num_batched_tokens=27)[0]
    [(plain, *_)] = on_ranks(1, job, folder, max_draft_tokens=0)
    for deltas, expected in zip(replies, plain, strict=True):
        assert_same_reply(deltas, expected)
    assert late == {False, True} and 6 <= stats.num_accepted_tokens < stats.num_draft_tokens


def has_head(options, peers):
    return bool(start_engine(options, peers=peers).runner.head)


def test_a_nan_in_one_shard_of_the_head_leaves_it_out_on_every_rank(on_ranks, tmp_path):
    folder, name = write_tiny(tmp_path, HYBRIDS[0], draft_head="random"), "mtp.layers.0.self_attn"
    weight = load_file(folder / "model.safetensors", backend="pread")[f"{name}.o_proj.weight"]
    weight[0, -1] = torch.nan
    change_tensors(folder, {f"{name}.o_proj.weight": weight})
    assert on_ranks(2, has_head, folder) == [False, False]


def before_and_after_an_eviction(engine):
    history = asking(random_tokens(85), 2)
    other = Request("evicts it", random_tokens(engine.info.max_model_len - 1), 1)
    _, stayed, _, came_back = (run(engine, r)[0] for r in (history, history, other, history))
    return stayed, came_back, engine.scheduler.stats.num_restored_pages


@pytest.mark.parametrize("family", ["qwen3_moe", HYBRIDS[1]])
def test_each_rank_brings_its_shard_back_from_host_memory(on_ranks, tmp_path, family):
    folder, job = write_tiny(tmp_path, family), partial(leading, before_and_after_an_eviction)
    sizes = {"max_total_tokens": 192 if family in HYBRIDS else 128, "host_cache_gib": 0.01}
    stayed, came_back, num_restored = on_ranks(2, job, folder, **sizes)[0]
    assert came_back == stayed and num_restored * 16 >= stayed[0].num_cached_tokens >= 48


def capacity_with_uneven_memory(options, peers):
    with mock.patch.object(memory, "host_available", lambda _: 2**20 >> peers.rank):
        return start_engine(replace(options, max_num_seqs=64), peers=peers).info.kv_capacity_tokens


def test_the_rank_with_least_memory_sizes_every_pool(on_ranks, qwen):
    pages = 2**19 // (16 * 2 * 2 * 16 * 4) - 1  # Tokens, layers, K and V, one head, FP32.
    assert on_ranks(2, capacity_with_uneven_memory, qwen) == [pages // 2 * 16] * 2


def fetches_and_addresses(options, peers):
    fetch = mock.Mock(return_value=None)
    start_engine(options, fetch, peers)
    addresses = {socket.laddr.ip for socket in psutil.Process().net_connections()}
    dist.barrier()
    return fetch.call_count, addresses


def test_one_rank_downloads_and_all_keep_to_loopback(on_ranks, qwen):
    counts, addresses = zip(*on_ranks(2, fetches_and_addresses, qwen), strict=True)
    assert counts == (1, 0) and all(addresses)
    for address in map(ipaddress.ip_address, set.union(*addresses)):
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_dummy_ranks_share_a_router_but_not_experts(qwen):
    config, cpu = load_config(qwen), torch.device("cpu")
    a, b = (load.Loader(config, torch.float32, rank=Rank(i, 2)).dummy_weights(cpu) for i in (0, 1))
    assert torch.equal(a.layers[1].ffn.router.weight.data, b.layers[1].ffn.router.weight.data)
    assert not torch.equal(a.layers[1].ffn.experts.down.data, b.layers[1].ffn.experts.down.data)


def test_a_size_that_cannot_work_is_refused_with_those_that_can():
    folder = CONFIGS / "Qwen3-30B-A3B-FP8"
    with pytest.raises(StartupError, match=r"size 3 cannot split .* one of 1, 2, 4, 8, 16, 32\."):
        start_engine(EngineOptions(folder, tensor_parallel_size=3))
    with pytest.raises(StartupError, match="48 columns, and fp8 needs a multiple of 32: lower"):
        load.Loader(load_config(folder), torch.bfloat16, rank=Rank(0, 16)).weight_bytes()


@pytest.mark.parametrize(
    ("num_gpus", "message"), [(2, "needs 4 GPUs, and found 2"), (4, "64 MiB. Add --shm-size=1g")]
)
def test_too_few_gpus_or_too_little_shared_memory_is_refused(monkeypatch, num_gpus, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: num_gpus)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=64 << 20))
    with pytest.raises(StartupError, match=message):
        group.own_device(torch.device("cuda"), Rank(1, 4))
