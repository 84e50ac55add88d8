"""The scheduler and its cache manager: random traffic, the prefix cache and fairness."""

import hashlib
import random
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest

from support.driving import has_drafts
from tests.engine.scheduler.simulation import NAN_TOKEN, Simulation, continuation
from warpdecode.engine.plan import PAGE_SIZE, Sequence
from warpdecode.engine.runner.graphs import padded_draft_sizes, padded_sizes
from warpdecode.engine.scheduler import scheduler
from warpdecode.engine.scheduler.prefix_cache import page_key
from warpdecode.protocol import Request


def fresh(name, length, max_tokens=1, **fields):
    """A request that shares no prefix with one of another name."""
    return Request(name, random.Random(name).choices(range(50), k=length), max_tokens, **fields)


def random_request(rng, name, earlier):
    """Most continue an earlier prompt and its reply, from any point of them."""
    prompt = []
    if earlier and rng.random() < 0.7:
        parent = rng.choice(earlier[-4:])
        prompt = (parent.prompt + continuation(parent))[: rng.choice([16, 32, 33, 48, 70])]
    prompt = (prompt + rng.choices(range(50), k=rng.randint(not prompt, 40)))[:80]
    if rng.random() < 0.05:
        prompt[rng.randrange(len(prompt))] = NAN_TOKEN
    scoring = {"score_prompt": True, "num_logprobs": 0} if rng.random() < 0.1 else {}
    salt = rng.choice([None, None, None, "tenant"])
    stop_ids = frozenset({0})
    return Request(name, prompt, rng.randint(0, 48), stop_ids=stop_ids, cache_salt=salt, **scoring)


def state_of(seq):
    if not seq.pages:
        return "preempted" if seq.was_preempted else "queued"
    return "prefilling" if seq.num_to_prefill else "decoding"


def random_drafts(rng, limit, seq):
    """The true continuation short of its last token, in which a token may be changed."""
    drafts = continuation(seq.request)[seq.num_sampled : -1][: rng.randint(0, limit)]
    if drafts and rng.random() < 0.6:
        drafts[rng.randrange(len(drafts))] = rng.randrange(1, 50)
    return tuple(drafts)


def random_head(rng, seq, index, count):
    right = [*continuation(seq.request), *[1] * 60][index : index + count]
    return tuple(token if rng.random() < 0.8 else rng.randrange(50) for token in right)


def random_traffic(seed, draft_rate=0.0, pause_rate=0.0, state_size=0, host_rows=0, head_rate=0.0):
    """Check every reply, and return a count of what happened on the way."""
    rng, seen = random.Random(seed), Counter()
    num_pages = rng.choice([8, 12]) + state_size * (1, 2, 4, 12)[seed % 4]
    head = partial(random_head, rng) if head_rate else None
    sizes = num_pages, 4, rng.choice([4, 17, 64])
    sim = Simulation(*sizes, seed % 5 > 0, state_size, host_rows, head)
    sim.transfer_steps = seed % 4
    requests, aborted = [], set()
    guess = partial(random_drafts, rng, sim.scheduler.max_step_tokens // 4 - 1)
    for step in range(600):
        if rng.random() < 0.12:
            requests.append(random_request(rng, str(step), requests))
            sim.scheduler.add(requests[-1])
        if sim.scheduler.sequences and rng.random() < 0.03:
            victim = rng.choice([*sim.scheduler.sequences.values()][:6])
            seen[f"abort when {state_of(victim)}"] += 1
            seen["abort among drafts"] += bool(sim.pending and has_drafts(sim.pending[0]))
            seen["abort in a transfer"] += sim.cache.is_transferring and victim is sim.cache._served
            aborted.add(victim.request.id)
            sim.scheduler.abort(victim.request.id)
        cached = set(sim.cache._page_of)
        otherwise = sim.from_head if head and rng.random() < head_rate else None
        sim.step(guess if draft_rate and rng.random() < draft_rate else otherwise)
        seen["ahead"] += sim.pending[0].is_ahead
        if pause_rate and rng.random() < pause_rate:
            sim.pause(rng.choice)
        elif pause_rate and rng.random() < 0.2:
            sim.resume()
        seen["paused in the queue"] += any(seq.is_paused for seq in sim.scheduler.waiting)
        seen["copied state"] += len(sim.pending[0].states.copies)
        seen["saved state"] += len(sim.pending[0].states.saves)
        seen["eviction"] += bool(cached - sim.cache._page_of.keys())
        seen["sharing"] += max(sim.cache._num_holders) > 1
    sim.resume()
    sim.run()
    for request in requests:
        deltas, expected = sim.deltas[request.id], continuation(request)
        assert sim.has_ended(request.id) != (request.id in aborted)
        if any(delta.error for delta in deltas):
            assert NAN_TOKEN in request.prompt
            seen["NaN"] += 1
        elif request.id not in aborted:
            assert sim.tokens(request.id) == expected
            assert deltas[0].num_cached_tokens < len(request.prompt)
            seen["hit"] += deltas[0].num_cached_tokens > 0
            if request.score_prompt:
                assert len(deltas[0].prompt_logprobs) == len(request.prompt) - 1
    assert sim.cache.num_free == sim.cache.num_pages
    stats = sim.scheduler.stats
    seen["accepted"] = stats.num_accepted_tokens
    seen["rejected"] = stats.num_draft_tokens - stats.num_accepted_tokens
    seen.update(restored=stats.num_restored_pages, wait=sim.num_waits)
    return seen + Counter(preemption=stats.num_preemptions)


def test_random_traffic_keeps_every_invariant_and_every_reply():
    seen = sum(map(random_traffic, range(30)), Counter())
    aborts = [f"abort when {state}" for state in ("queued", "prefilling", "decoding", "preempted")]
    assert all(seen[event] >= 5 for event in [*aborts, "eviction", "sharing", "preemption"]), seen
    assert seen["hit"] >= 100 and seen["NaN"] >= 5, seen


def test_random_drafts_keep_every_invariant_and_every_reply():
    seen = sum((random_traffic(seed, draft_rate=0.3) for seed in range(30)), Counter())
    assert all(seen[event] >= 5 for event in ["abort among drafts", "eviction", "preemption"]), seen
    assert all(seen[event] >= 100 for event in ["accepted", "rejected", "hit"]), seen


def test_late_masks_keep_every_invariant_and_every_reply():
    seen = sum((random_traffic(seed, pause_rate=0.2) for seed in range(3)), Counter())
    assert seen["paused in the queue"] >= 20, seen


def test_drafts_take_only_free_pages_and_give_way_to_an_admission():
    sim = Simulation(4)
    sim.scheduler.add(fresh("a", 20, max_tokens=40))
    sim.scheduler.add(fresh("b", 10, max_tokens=5))
    sim.step()
    assert sim.step(lambda seq: (1,) * 35 * (seq.request.id == "a")) == {"a": 28, "b": 1}
    sim.scheduler.add(fresh("c", 3))
    assert sim.step(lambda seq: (1,)) == {"a": 1, "b": 1, "c": 3}
    assert not sim.scheduler.num_preemptions


def test_drafts_go_on_beside_a_long_prefill_and_count_against_the_step():
    sim = Simulation(20, max_step_tokens=32)
    sim.scheduler.add(fresh("a", 20, max_tokens=40))
    sim.step()
    sim.scheduler.add(fresh("b", 100))
    sim.step()
    assert sim.step(lambda seq: (1,) * 5) == {"a": 6, "b": 26}


def test_keys_depend_on_the_salt_the_whole_prefix_and_every_bit_of_a_token():
    def key(tokens, salt=None):
        seq = Sequence(Request("", tokens, 1, cache_salt=salt), tokens, len(tokens))
        return page_key(seq, len(tokens) // PAGE_SIZE - 1)

    page, other = list(range(PAGE_SIZE)), [1] * PAGE_SIZE
    keys = [key(page, salt) for salt in (None, "", "None", "a", "\ud83d", "\\ud83d")]
    keys += [key(first + page) for first in (page, other)]
    keys += [key([first, *page[1:]]) for first in (2**8, 2**16)]
    assert len(set(keys)) == len(keys)


def test_a_turn_hashes_only_its_end_and_gets_the_keys_of_a_reply_page_by_page(monkeypatch):
    def keys(num_prompt, salt):
        seq = Sequence(Request("", tokens[:num_prompt], 1, cache_salt=salt), tokens, len(tokens))
        return [page_key(seq, index) for index in range(len(tokens) // PAGE_SIZE)]

    tokens, sha256 = fresh("history", 5000).prompt, mock.Mock(wraps=hashlib.sha256)
    assert keys(4500, "a") == keys(1, "a") and {*keys(4500, "a")}.isdisjoint(keys(4500, "b"))
    monkeypatch.setattr(hashlib, "sha256", sha256)
    before = keys(5000, "a")
    assert sha256.call_count == 1 + (5000 - 4096) // PAGE_SIZE
    tokens[2000] += 1
    after = keys(5000, "a")
    assert after == keys(1, "a") and len({*before} & {*after}) == 2000 // PAGE_SIZE


def test_only_the_same_salt_shares_and_scoring_shares_nothing():
    sim, request = Simulation(20), fresh("a", 40)
    salts = [None, "x", "y", "x", None]
    hits = [sim.run(replace(request, id=str(i), cache_salt=s))[0] for i, s in enumerate(salts)]
    assert hits == [0, 0, 0, 32, 32]
    assert sim.run(replace(request, score_prompt=True, num_logprobs=0)) == [0]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    sim, first, second = Simulation(7), fresh("first", 49), fresh("second", 49)
    for request in (first, second, replace(first, id="used again"), fresh("evicts one page", 17)):
        sim.run(request)
    assert sim.run(replace(first, id="kept")) == [48]
    assert sim.run(replace(second, id="shortened")) == [32]


def test_an_aborted_prefill_leaves_its_committed_pages_and_no_others():
    sim, request = Simulation(20, max_step_tokens=32), fresh("a", 200)
    sim.scheduler.add(request)
    for _ in range(3):
        sim.step()
    sim.scheduler.abort("a")
    assert sim.run(replace(request, id="retry")) == [64]


def test_pages_that_no_logits_vouch_for_are_not_cached():
    sim, healthy = Simulation(20), fresh("healthy", 40)
    sim.run(Request("samples nothing", [*healthy.prompt, NAN_TOKEN], max_tokens=0))
    assert sim.run(healthy) == [0]
    assert sim.tokens("healthy") == continuation(healthy)


def test_a_recomputed_page_does_not_age_before_the_reply_that_follows_it():
    sim, request = Simulation(6), fresh("a", 32)
    sim.run(request)
    sim.run(again := replace(request, id="again", max_tokens=34))
    sim.run(fresh("evicts one page", 40))
    assert sim.run(Request("next turn", again.prompt + continuation(again), 1)) == [48]


def test_a_waiting_twin_starts_once_it_can_share_the_prompt():
    sim, request = Simulation(26), fresh("first", 320, max_tokens=30)
    sim.scheduler.add(request)
    sim.scheduler.add(replace(request, id="twin"))
    while not sim.deltas["twin"]:
        sim.step()
    assert not sim.has_ended("first")


def test_aborting_a_blocked_request_starts_the_one_behind_it():
    sim, running = Simulation(20), fresh("running", 200, max_tokens=100)
    for request in (running, fresh("blocked", 300), replace(running, id="twin", max_tokens=1)):
        sim.scheduler.add(request)
    for _ in range(10):
        assert "twin" not in sim.step()
    sim.scheduler.abort("blocked")
    assert "twin" in sim.step()


def test_prompts_that_arrive_together_share_most_of_their_work():
    sim, request = Simulation(200, max_step_tokens=32), fresh("a", 500)
    first, *others = sim.run(*(replace(request, id=str(i)) for i in range(4)))
    assert first == 0 and min(others) >= 500 - 2 * 32


def test_a_preempted_request_does_not_report_its_own_pages_as_cached():
    sim = Simulation(13, max_step_tokens=16)
    sim.scheduler.add(fresh("grows", 10, max_tokens=8))
    sim.step()
    assert sim.run(fresh("preempted in prefill", 190)) == [0]
    assert sim.scheduler.num_preemptions == 1


def test_a_short_prompt_and_a_stream_do_not_wait_for_a_long_prefill():
    sim = Simulation(100)
    sim.scheduler.add(fresh("stream", 3, max_tokens=100))
    sim.step()
    sim.scheduler.add(fresh("long", 1000))
    assert sim.step() == {"stream": 1, "long": 63}
    sim.scheduler.add(fresh("short", 20))
    assert sim.step() == {"stream": 1, "short": 20, "long": 43}


def test_short_prompts_cannot_take_more_than_half_from_a_long_one():
    sim = Simulation(100, num_slots=8)
    sim.scheduler.add(fresh("long", 32 * 20))
    for step in range(20):
        for i in range(3):
            sim.scheduler.add(fresh(f"{step} {i}", 30))
        assert sim.step()["long"] == 32


def test_chunks_shrink_deep_in_a_prompt_unless_it_runs_alone(monkeypatch):
    monkeypatch.setattr(scheduler, "_CONTEXT_PER_TOKEN_COST", 100)
    sim = Simulation(100)
    sim.scheduler.add(fresh("long", 1000))
    assert [sim.step() for _ in range(5)] == [{"long": 64}] * 5
    sim.scheduler.add(fresh("stream", 4, max_tokens=9))
    assert [sim.step()["long"] for _ in range(2)] == [60 // 4, 64 // 4]


def test_short_requests_pass_a_long_one_that_waits_for_pages_but_never_starve_it():
    sim = Simulation(20, num_slots=8)
    sim.scheduler.add(fresh("holds the pool", 200, max_tokens=40))
    sim.scheduler.add(fresh("long", 300))
    for step in range(100):
        sim.scheduler.add(fresh(str(step), 5, max_tokens=4))
        sim.step()
        if step == 20:
            assert sim.has_ended("10") and not sim.deltas["long"]
    assert sim.has_ended("long")


@pytest.mark.parametrize("is_behind_another", [False, True])
def test_the_choices_of_a_long_cached_prompt_start_a_few_at_a_time(monkeypatch, is_behind_another):
    monkeypatch.setattr(scheduler, "ADMITTED_PAGES_PER_STEP", 6)
    sim, request = Simulation(60, num_slots=8), fresh("a", 3 * PAGE_SIZE + 1, max_tokens=30)
    sim.scheduler.add(request)
    sim.scheduler.add(fresh("holds the pool", 20 * PAGE_SIZE + 1, max_tokens=30))
    if is_behind_another:
        sim.scheduler.add(fresh("blocked", 59 * PAGE_SIZE))
    for _ in range(10):
        sim.step()
    for choice in range(5):
        sim.scheduler.add(replace(request, id=str(choice)))
    assert [len(sim.step()) for _ in range(3)] == [4, 6, 7]


def test_decode_steps_do_not_look_up_a_blocked_request(monkeypatch):
    sim = Simulation(20)
    sim.scheduler.add(fresh("holds the pool", 200, max_tokens=100))
    sim.scheduler.add(fresh("blocked", 300))
    for _ in range(10):
        sim.step()
    monkeypatch.delattr(type(sim.cache), "match")
    assert [sim.step() for _ in range(50)] == [{"holds the pool": 1}] * 50


@pytest.mark.parametrize("max_rows", [1, 5, 100, 128, 300, 1024])
@pytest.mark.parametrize(("sizes", "min_rows"), [(padded_sizes, 1), (padded_draft_sizes, 2)])
def test_graph_padding_never_crosses_a_power_of_two(max_rows, sizes, min_rows):
    for rows in range(min_rows, max_rows + 1):
        padded = min(size for size in sizes(max_rows) if size >= rows)
        assert (padded - 1).bit_length() == (rows - 1).bit_length()
