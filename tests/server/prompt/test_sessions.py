"""An agent's prompts, from the real templates, hit the snapshots of a hybrid model's cache."""

import operator
import shutil
from itertools import takewhile
from typing import NamedTuple

import httpx
import pytest

from support.checkpoints import write_tiny
from support.harness import IM_END, QWEN, byte_tokenizer
from support.serving import serving
from tests.server.apis import ASK
from tests.server.calls import CHAT_TOOLS, written
from tests.server.prompt.test_hybrid_templates import HYBRID_TEMPLATES, request_of
from tests.server.prompt.test_templates import STRICT_TEMPLATES, say
from warpdecode.engine.plan import PAGE_SIZE, ChunkResult
from warpdecode.engine.scheduler.scheduler import Scheduler
from warpdecode.engine.scheduler.snapshots import HybridCacheManager
from warpdecode.protocol import Logprobs
from warpdecode.server.conversation import CallSyntax

MAX_REPEATED = 64  # Tokens that a turn may compute though an earlier prompt held them.
STATE_PAGES = 195  # As for Qwen3.6-35B.
NUM_PAGES = 500 + 8 * STATE_PAGES  # Too few for a snapshot of every turn.
QUERIES, NUM_TURNS = (0, 6, 7, 14), 20  # The turns that begin with a user's message.


def words(name, count):
    return " ".join(f"{name}{i % 10}" for i in range(count))


def num_shared(first, second):
    return sum(takewhile(bool, map(operator.eq, first, second)))


RULES = words("rule", 200)


class Turn(NamedTuple):
    prompt: list[int]
    num_held: int  # Its longest common prefix with an earlier prompt.
    num_cached: int


class Agent:
    """Sends its history to the real scheduler and cache manager. Only the tokens are scripted."""

    def __init__(self, model, name, has_head=False, **fields):
        self._model, self._name, self._fields = model, name, {"tools": CHAT_TOOLS} | fields
        cache = HybridCacheManager(NUM_PAGES, True, STATE_PAGES)
        self._scheduler = Scheduler(cache, 4, 512, has_head)
        self._prompts = [[]]

    def send(self, history, reasoning="Hm.", answer="Yes."):
        request = request_of(self._model, self._name, history, **self._fields)
        if self._name in STRICT_TEMPLATES:
            answer = f"{reasoning}\n</think>\n\n{answer}"
        reply = [*self._model.tokenizer.encode(answer, add_special_tokens=False), IM_END]
        self._scheduler.add(request)
        deltas = []
        while self._scheduler.sequences:
            plan = self._scheduler.plan()
            [chunk] = plan.chunks
            scores = [Logprobs(0.0, [])] * len(chunk.scored)
            result = ChunkResult([reply[i] for i in chunk.samples], scores=scores)
            deltas += self._scheduler.commit(plan, [result])
        num_held = max(num_shared(request.prompt, other) for other in self._prompts)
        self._prompts.append(request.prompt)
        return Turn(request.prompt, num_held, deltas[0].num_cached_tokens)

    def work(self, reasoning_is="kept"):
        """Return the turns, and the history. Each query leads to calls, and then to an answer."""
        history, turns = [say("system", RULES)], []
        for turn in range(NUM_TURNS):
            if turn in QUERIES:
                if reasoning_is == "dropped at each query":
                    history = [message | {"reasoning": None} for message in history]
                history.append(say("user", words(f"task{turn}_", 30)))
            if turn in (0, 10):
                history.append(say("system", words("note", 50)))
            reasoning, arguments = words("step", 150 if turn == 3 else 40), {"path": f"{turn}.py"}
            sent_back = {} if reasoning_is == "dropped" else {"reasoning": reasoning}
            if turn + 1 in (*QUERIES, NUM_TURNS):
                turns.append(self.send(history, reasoning, "Done."))
                history.append(say("assistant", "Done.", **sent_back))
                continue
            turns.append(
                self.send(history, reasoning, written(CallSyntax.XML, ("edit", arguments)))
            )
            calls = [{"id": str(turn), "function": {"name": "edit", "arguments": arguments}}]
            history.append(say("assistant", None, tool_calls=calls, **sent_back))
            history.append(say("tool", words("line", 40 + turn), tool_call_id=str(turn)))
        return turns, history


@pytest.mark.parametrize(
    ("name", "fields", "keeps_reasoning"),
    [
        ("qwen3_5_think", {}, False),
        ("qwen3_6_v2", {}, False),
        ("qwen3_6_v2", {"preserve_thinking": True}, True),
        ("qwen3_6_v2", {"has_head": True}, False),
        ("qwen3_8_v2", {}, True),
        ("qwen3_coder_next", {}, None),
    ],
)
@pytest.mark.parametrize("reasoning_is", ["kept", "dropped", "dropped at each query"])
def test_no_turn_repeats_what_an_earlier_prompt_held(
    model, name, fields, keeps_reasoning, reasoning_is
):
    agent = Agent(model, name, **fields)
    turns, _ = agent.work(reasoning_is)
    assert max(turn.num_held - turn.num_cached for turn in turns) <= MAX_REPEATED

    # A query may rewrite the history, but only from the reply to the query before it.
    is_rewritten = keeps_reasoning is False or (keeps_reasoning and "query" in reasoning_is)
    for index in range(1, NUM_TURNS):
        source = index - 1
        if is_rewritten and index in QUERIES:
            source = QUERIES[QUERIES.index(index) - 1]
        assert 0 <= len(turns[source].prompt) - turns[index].num_held <= 2  # `<think>`, newline.

    second = agent.send([say("system", RULES), ASK])
    assert second.num_held > 700 and second.num_held - second.num_cached <= PAGE_SIZE + 2


@pytest.mark.parametrize("name", HYBRID_TEMPLATES)
@pytest.mark.parametrize("tools", [None, CHAT_TOOLS])
@pytest.mark.parametrize("note", [None, "system", "user"])
def test_results_as_user_text_and_passing_notes_repeat_nothing(model, name, tools, note):
    """Only without tools do the tags make a result. The note is at the end of each prompt alone."""
    agent, history = Agent(model, name, tools=tools), [say("system", RULES)]
    for index in range(9):
        text = words(f"line{index}_", 30)
        history.append(say("user", f"<tool_response>{text}</tool_response>" if index % 4 else text))
        turn = agent.send([*history, say(note, words("todo", 40))] if note else history)
        assert turn.num_held - turn.num_cached <= MAX_REPEATED
        history.append(say("assistant", "Read.", reasoning=words("step", 30)))


@pytest.mark.parametrize("name", STRICT_TEMPLATES)
def test_a_session_with_other_system_text_reuses_the_tools(model, name):
    agent = Agent(model, name)
    agent.send([say("system", RULES), ASK])
    turn = agent.send([say("system", f"Other {RULES}"), ASK])
    assert "</tools>" in model.tokenizer.decode(turn.prompt[: turn.num_cached])


@pytest.mark.parametrize("name", HYBRID_TEMPLATES)
def test_a_pruned_result_costs_the_turns_since_its_query_and_only_once(model, name):
    agent = Agent(model, name)
    turns, history = agent.work()
    *earlier, _, _, _, _ = history  # It ends with a call, whose result is replaced.
    first, second = (agent.send([*earlier, say("tool", words(t, 99))]) for t in ("cut", "gone"))
    assert first.num_held < len(turns[-2].prompt) - MAX_REPEATED
    assert first.num_cached >= len(turns[QUERIES[-1]].prompt) - MAX_REPEATED
    assert second.num_held - second.num_cached <= 256


def test_a_served_model_reports_cached_tokens_and_gives_the_same_reply(tmp_path):
    folder, tokenizer = write_tiny(tmp_path, "qwen3_5_moe"), byte_tokenizer()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(QWEN / "chat_templates" / "qwen3_6_v2.jinja", folder / "chat_template.jinja")
    settings = {"max_tokens": 8, "temperature": 0, "return_token_ids": True, "ignore_eos": True}
    rules, query = say("system", "Be brief. " * 9), say("user", "Why? " * 20)
    with serving(folder, "--device", "cpu") as server, httpx.Client(trust_env=False) as http:

        def ask(*messages, **fields):
            body = settings | fields | {"messages": messages}
            reply = http.post(f"{server.url}/chat/completions", json=body, timeout=60).json()
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            return reply["prompt_token_ids"], cached, reply["choices"][0]["token_ids"]

        # Three layers keep 112 rows of 16 floats each, and a page has 4 KiB.
        assert "A state or a snapshot takes 96 tokens of the KV cache." in server.log
        prompt, num_cached, _ = ask(rules, query)
        assert num_cached == 0
        history = [rules, query, say("assistant", "So.", reasoning="Hm."), ASK]
        _, num_cached, tokens = ask(*history)
        assert len(prompt) - 32 < num_cached < len(prompt)
        assert ask(*history, cache_salt="cold")[1:] == (0, tokens)
        assert ask(rules, ASK)[1] == 96  # The system turn has 100 tokens.
