"""Graphs, dependent launch, compilation and memory, on a few layers of real models' shapes."""

import gc
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from support.checkpoints import CONFIGS
from support.driving import (
    GREEDY,
    drain,
    forced_logits,
    median_error,
    random_tokens,
    run,
    tokens_of,
)
from tests.gpu.test_grammar import without_waiting
from tests.kernels.cards import with_card
from warpdecode.check.compare import TOLERANCE
from warpdecode.engine.startup.build import start_engine
from warpdecode.engine.startup.kernel_check import precompile
from warpdecode.options import EngineOptions
from warpdecode.protocol import Request, Sampling, StartupError

pytestmark = pytest.mark.gpu
VOCAB_SIZE = 151936
PACKED = {"quantization": "nvfp4", "kv_cache_dtype": "fp8"}
HYBRID = {"model": "Qwen3.6-35B-A3B", "hf_overrides": {"num_hidden_layers": 4}}
HYBRID |= {"max_total_tokens": 2**19}  # Room for a state in every slot.
QWEN4 = HYBRID | {"model": "Qwen4-35B-A3B"}
QWEN4["hf_overrides"] = {"num_hidden_layers": 4, "ngram_vocab_size_base": 10007}
SAMPLINGS = [
    GREEDY,
    Sampling(temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05),
    Sampling(top_p=0.9, min_p=0.01, seed=1, presence_penalty=1, logit_bias={3: 1}),
]


def gpu_engine(model="Qwen3-30B-A3B", **options):
    defaults = {"load_format": "dummy", "hf_overrides": {"num_hidden_layers": 2}}
    options = defaults | {"max_total_tokens": 32768, "enable_prefix_caching": False} | options
    return start_engine(EngineOptions(CONFIGS / model, **options))


def rows(count, length):
    return [random_tokens(length, seed, VOCAB_SIZE) for seed in range(count)]


def launch_in_turn(engine):
    """Turn off dependent launch, and the graphs that were captured with it."""
    runner, kernels = engine.runner, engine.runner.model.kernels
    plain = with_card(kernels, has_pdl=False)
    runner.model, runner.graphs = replace(runner.model, kernels=plain), None
    precompile(runner, 8192)


def mixed_traffic(engine):
    """Arrivals into a running batch, so that most steps mix decode and prefill, in odd sizes."""
    lengths = [1, 2, 3, 9, 17, 33, 70, 130, 300, 700, 1500, 3000, 13000, *range(1, 140)]
    for i, length in enumerate(lengths):
        prompt = random_tokens(length, i, VOCAB_SIZE)
        scoring = {"num_logprobs": i % 21, "score_prompt": length < 400} if i % 4 == 0 else {}
        engine.add(Request(str(i), prompt, 150, SAMPLINGS[i % 3], **scoring))
        engine.step()
    finals = [deltas[-1] for deltas in drain(engine).values()]
    assert finals and all(delta.finish_reason == "length" for delta in finals)


def test_graph_replay_equals_eager_at_every_batch_size():
    engine = gpu_engine()
    for layer in engine.runner.cache:
        layer.fill_(torch.nan)
    run(engine, Request("the largest prefill", rows(1, 9000)[0], 2))
    graphs = engine.runner.graphs
    for count in range(1, 129):
        engine.runner.graphs = graphs
        replayed = forced_logits(engine, rows(count, 19), prompt_length=15)
        engine.runner.graphs = None
        assert torch.equal(replayed, forced_logits(engine, rows(count, 19), 15)), count


@pytest.mark.parametrize("options", [{}, HYBRID | {"quantization": "fp8"}], ids=["bf16", "hybrid"])
def test_a_prefill_in_graphs_equals_an_eager_one(options):
    engine = gpu_engine(**options)
    # The head's drafts depend on earlier requests, and a wider step rounds differently.
    graphs, engine.speculator = engine.runner.graphs, None
    for count, length in [(1, 1), (1, 3), (2, 37), (1, 129), (3, 200), (1, 900), (1, 1536)]:
        engine.runner.graphs = graphs
        replayed = forced_logits(engine, rows(count, length + 2), length)
        engine.runner.graphs = None
        assert torch.equal(replayed, forced_logits(engine, rows(count, length + 2), length)), length


@pytest.mark.parametrize("options", [{}, PACKED], ids=["bf16", "packed"])
def test_dependent_launch_changes_no_bit(options):
    engine = gpu_engine(**options)
    fast = {count: forced_logits(engine, rows(count, 200), 100) for count in (1, 2, 5, 16, 40)}
    launch_in_turn(engine)
    for count, logits in fast.items():
        assert torch.equal(logits, forced_logits(engine, rows(count, 200), 100)), count


def logit_bits_of_changing_batches(engine, num_steps):
    """A checksum of each step's logits, as requests of many lengths come and go."""
    rng, sums, sizes, sample = random.Random(0), [], set(), engine.runner.sampler.sample

    def record(kernels, logits, *args):
        sums.append(logits.view(torch.int32).sum())
        sizes.add(len(logits))
        return sample(kernels, logits, *args)

    engine.runner.sampler.sample = record
    for step in range(num_steps):
        if step % 50 == 0 or not engine.has_work:
            for i in range(rng.choice([1, 3, 8, 20, 40, 100])):
                prompt = random_tokens(rng.randint(1, 200), step + i, VOCAB_SIZE)
                engine.add(Request(f"{step} {i}", prompt, rng.randint(2, 60), GREEDY))
        engine.step()
    assert {1, 2, 3} <= sizes and len(sizes) > 40 and len(sums) >= 1000
    return torch.stack(sums)


@pytest.mark.parametrize("options", [{}, {"quantization": "fp8"}, PACKED], ids=str)
def test_dependent_launch_changes_no_bit_over_a_thousand_steps(options):
    options = options | {"hf_overrides": {"num_hidden_layers": 4}, "max_draft_tokens": 0}
    fast = logit_bits_of_changing_batches(gpu_engine(**options), 1100)
    engine = gpu_engine(enforce_eager=True, **options)
    launch_in_turn(engine)
    assert torch.equal(fast, logit_bits_of_changing_batches(engine, 1100))


@pytest.mark.parametrize(
    "options",
    [{}, {"moe_kernel": "grouped"}, PACKED, HYBRID | {"enable_prefix_caching": True}],
    ids=str,
)
def test_nothing_compiles_or_waits_for_the_gpu_once_ready(options, monkeypatch):
    import triton

    for kernel in gc.get_objects():  # Forget what other tests compiled.
        if type(kernel) is triton.JITFunction:
            kernel.device_caches.clear()
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **c: compiled.append(c["repr"])
    )
    engine = gpu_engine(**{"max_total_tokens": 20000} | options)
    assert compiled
    compiled.clear()
    engine.runner.launch = without_waiting(engine.runner.launch)
    mixed_traffic(engine)
    assert not compiled


@pytest.mark.parametrize(
    ("moe_kernel", "count", "form"),
    [
        ("warp", 1, "_per_token"),
        ("warp", 64, "_per_expert"),
        ("warp", 100, "_per_expert"),
        ("grouped", 1, "_grouped"),
    ],
)
def test_every_layer_decodes_through_the_chosen_kernels(moe_kernel, count, form):
    engine = gpu_engine(moe_kernel=moe_kernel, max_draft_tokens=0)
    for i, prompt in enumerate(rows(count, 4)):
        engine.add(Request(str(i), prompt, 9, GREEDY))
    engine.step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        drain(engine)
    names = Counter(
        e.name for e in profile.events() if e.name.endswith(("_up_kernel", "_down_kernel"))
    )
    assert names == {f"{form}_gate_up_kernel": 2 * 8, f"{form}_down_kernel": 2 * 8}


def test_preempted_requests_all_finish_and_a_seed_repeats():
    engine = gpu_engine(max_total_tokens=512)
    requests = [Request(str(i), row, 200, SAMPLINGS[2]) for i, row in enumerate(rows(6, 40))]
    first, second = ([tokens_of(d) for d in run(engine, *requests)] for _ in range(2))
    assert first == second and engine.scheduler.num_preemptions
    assert all(len(tokens) == 200 for tokens in first)


def test_snapshots_give_the_logits_of_a_cold_run():
    engine, [tokens] = gpu_engine(**HYBRID, enable_prefix_caching=True), rows(1, 300)
    engine.runner.cache.fill_(torch.nan)
    # The first run leaves snapshots at 208, in its prompt, and at 256, in its reply.
    cold = forced_logits(engine, [tokens], 250, cache_salt="shared")
    for length, position in ((250, 208), (270, 256)):
        probe = Request("probe", tokens[:length], 0, cache_salt="shared")
        assert run(engine, probe)[0][0].num_cached_tokens == position
        warm = forced_logits(engine, [tokens], length, cache_salt="shared")
        assert median_error(warm, cold[:, length - 250 :]) < 2 * TOLERANCE, position


def test_a_pool_that_takes_all_the_memory_leaves_room_to_serve():
    engine = gpu_engine(
        max_total_tokens=None,
        gpu_memory_utilization=1.0,
        max_num_seqs=128,
        hf_overrides={"num_hidden_layers": 2, "max_position_embeddings": 2**19},
    )
    assert engine.info.kv_capacity_tokens < 128 * 2**19
    mixed_traffic(engine)


def test_what_the_card_cannot_serve_is_refused():
    with pytest.raises(StartupError, match=r"too large for the .*weights take 894\.\d GiB"):
        start_engine(EngineOptions(CONFIGS / "Qwen3-Coder-480B-A35B-Instruct", load_format="dummy"))
    with pytest.raises(StartupError, match="float32 needs --device cpu"):
        gpu_engine(dtype="float32")
