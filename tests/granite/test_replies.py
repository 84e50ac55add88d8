"""The real Granite checkpoint over HTTP, against Transformers on the same weights."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx
import pytest
import torch

from support.checkpoints import oracle
from support.serving import serving

pytestmark = pytest.mark.granite
PROMPTS = [
    "Write a Python function that checks whether a string is a palindrome.",
    "Write a SQL query that returns the three customers with the highest total order value.",
    "Fix the bug and explain it:\n\ndef mean(xs):\n    return sum(xs) / len(xs) + 1",
    "Write a bash one-liner that counts the lines in every .py file under this folder.",
    "Implement binary search over a sorted slice in Rust.",
]


@dataclass
class Reply:
    prompt: list = field(default_factory=list)
    ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    text: str = ""
    times: list = field(default_factory=list)

    @property
    def tokens_per_s(self):
        return (len(self.ids) - 1) / (self.times[-1] - self.times[0])


def chat(server, prompt, **fields):
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "stream": True}
    reply, url = Reply(), f"{server.url}/chat/completions"
    with httpx.stream(
        "POST", url, json=body | {"return_token_ids": True} | fields, timeout=300
    ) as r:
        for line in r.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                choice = chunk["choices"][0]
                reply.prompt += chunk.get("prompt_token_ids", [])
                reply.ids += choice.get("token_ids", [])
                reply.times += [time.perf_counter()] * len(choice.get("token_ids", []))
                reply.logprobs += (choice["logprobs"] or {"content": []})["content"]
                reply.text += choice["delta"].get("content", "")
    return reply


@pytest.fixture(scope="module")
def name(request):
    return request.config.getoption("--granite")


@pytest.fixture(scope="module")
def tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def generate(model, tokenizer, prompt, max_tokens):
    """Return Transformers' prompt ids and its greedy reply."""
    messages = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)[0].tolist()
    return ids[: inputs.input_ids.shape[1]], ids[inputs.input_ids.shape[1] :]


def test_float32_on_the_cpu_gives_the_greedy_output_of_transformers(name, tokenizer):
    with serving(name, "--device", "cpu", "--dtype", "float32") as server:
        replies = [chat(server, prompt, max_tokens=96) for prompt in PROMPTS]
    model = oracle(name)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        prompt_ids, ids = generate(model, tokenizer, prompt, 96)
        assert (reply.prompt, reply.ids) == (prompt_ids, ids)
        assert reply.text == tokenizer.decode(ids, skip_special_tokens=True)


def test_two_cpu_ranks_give_the_reply_of_one(name):
    def reply(size):
        with serving(name, "--device", "cpu", "--max-total-tokens", 512, "-tp", size) as server:
            return chat(server, PROMPTS[0], max_tokens=24)

    one, two = reply(1), reply(2)
    print(two.text)
    assert len(one.ids) == 24 and (two.ids, two.text) == (one.ids, one.text)


@pytest.mark.gpu
def test_the_gpu_follows_transformers_alone_and_all_at_once(name, tokenizer):
    with serving(name, "--device", "cuda", "--max-total-tokens", 16384) as server:
        assert "Triton, warp decode, bfloat16, CUDA graphs" in server.log

        def ask(prompt):
            return chat(server, prompt, max_tokens=192, logprobs=True, top_logprobs=5)

        alone = [ask(prompt) for prompt in PROMPTS]
        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            together = list(pool.map(ask, PROMPTS))
    print(alone[0].text)
    model = oracle(name).cuda()
    model.set_experts_implementation("eager")
    for reply in alone + together:
        # Up to the first difference, these are the logits of Transformers' own greedy run.
        logits = model(torch.tensor([reply.prompt + reply.ids[:-1]]).cuda()).logits[0]
        tops = logits[len(reply.prompt) - 1 :].topk(5).indices.tolist()
        at = next((i for i, top in enumerate(tops) if top[0] != reply.ids[i]), None)
        print(f"{len(reply.ids)} tokens, {reply.tokens_per_s:.0f} a second, first differs at {at}")
        if at is not None:
            ours = [entry["token"] for entry in reply.logprobs[at]["top_logprobs"]]
            assert reply.ids[at] in tops[at] and tokenizer.decode(tops[at][0]) in ours
