import pytest

from support.harness import IM_END, IM_START, MAX_MODEL_LEN, PADDING_ID, logprob_of

# The official client marks this whole route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def complete(client):
    return lambda prompt, **fields: client.completions.create(model="any", prompt=prompt, **fields)


def test_reply_has_sixteen_tokens_by_default(complete, engine, ids):
    engine.script = ids(" a") * 20
    reply = complete("Say")
    assert (reply.object, reply.usage.completion_tokens) == ("text_completion", 16)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" a" * 16, "length")


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Hello, world!", [[9707, 11, 1879, 0]]),
        ("<|fim_prefix|>a", [[151659, 64]]),
        ([5, PADDING_ID], [[5, PADDING_ID]]),
        (["1", "2"], [[16], [17]]),
        ([[1, 2], [3]], [[1, 2], [3]]),
    ],
)
def test_prompt_is_text_or_ids_or_a_list_of_either(complete, engine, prompt, expected):
    complete(prompt)
    assert [request.prompt for request in engine.requests] == expected


def test_choices_are_numbered_by_prompt_however_they_finish(complete, engine, ids):
    engine.script = lambda request: [0.05 if request.prompt == ids("a") else 0.0, *request.prompt]
    reply = complete(["a", "b c"], n=2, max_tokens=1, echo=True)
    texts = [(choice.index, choice.text) for choice in reply.choices]
    assert texts == [(0, "aa"), (1, "aa"), (2, "b cb"), (3, "b cb")]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 4)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_prompts_as_evaluation_harnesses_ask(complete, engine, ids, max_tokens):
    prompts = [ids("Hello, world"), ids("One")]
    engine.script = ids(" more")
    reply = complete(prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
    for prompt, text, choice in zip(prompts, ["Hello, world", "One"], reply.choices, strict=True):
        scored = (prompt + engine.script * max_tokens)[1:]
        assert choice.text == text + " more" * max_tokens == "".join(choice.logprobs.tokens)
        assert choice.logprobs.token_logprobs == [None, *map(logprob_of, scored)]
        assert choice.finish_reason == "length"
    assert reply.choices[0].logprobs.top_logprobs[:2] == [None, {"!": -1, ",": logprob_of(11)}]
    assert reply.usage.completion_tokens == 2 * max_tokens


def test_prompt_that_fills_the_context_can_still_be_scored(complete, engine):
    reply = complete([5] * MAX_MODEL_LEN, echo=True, logprobs=0, max_tokens=0)
    assert len(reply.choices[0].logprobs.token_logprobs) == MAX_MODEL_LEN


def test_prompt_is_scored_only_when_echoed(complete, engine):
    assert complete("Hello there", logprobs=0).choices[0].logprobs.tokens == ["<|im_end|>"]
    assert not engine.requests[0].score_prompt


def test_offsets_point_into_the_text_streamed_or_not(complete, engine, ids):
    engine.script = [*ids("🦩"), 0.01, IM_START, *ids(" bird"), 0.01, *ids(" flies"), IM_END]
    fields = {"echo": True, "logprobs": 2, "extra_body": {"return_token_ids": True}}
    [whole] = complete("A pink", **fields).choices
    offsets = dict(zip(whole.logprobs.tokens, whole.logprobs.text_offset, strict=True))
    assert whole.text == "A pink🦩 bird flies"
    assert all(offsets[word] == whole.text.index(word) for word in (" pink", " bird", " flies"))
    assert whole.logprobs.tokens[2].startswith("bytes:\\xf0\\x9f")
    assert (whole.prompt_token_ids, whole.token_ids[-1]) == (ids("A pink"), IM_END)

    parts = [chunk.choices[0] for chunk in complete("A pink", stream=True, **fields)]
    assert "".join(part.text for part in parts) == whole.text
    assert [i for part in parts for i in part.token_ids] == whole.token_ids
    assert [hasattr(part, "prompt_token_ids") for part in parts[:2]] == [True, False]
    for name, values in whole.logprobs:
        assert [value for part in parts for value in getattr(part.logprobs, name)] == values


def test_suffix_builds_the_fill_in_the_middle_prompt_and_markers_end_it(complete, engine, ids):
    engine.script = ids("x + y", "<|file_sep|>", "more")
    ready_made = "<|fim_prefix|>return <|fim_suffix|>\n}<|fim_middle|>"
    for reply in (complete("return ", suffix="\n}"), complete(ready_made)):
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("x + y", "stop")
    assert [request.prompt for request in engine.requests] == [ids(ready_made)] * 2
    assert complete("return ", max_tokens=5).choices[0].text == "x + y<|file_sep|>more"


def test_markers_in_the_file_being_filled_stay_text(complete, engine, ids, qwen):
    text = "<|fim_middle|><|endoftext|>"
    complete(text, suffix=text)
    prompt = engine.requests[0].prompt
    assert qwen.decode(prompt) == f"<|fim_prefix|>{text}<|fim_suffix|>{text}<|fim_middle|>"
    assert prompt.count(*ids("<|fim_middle|>")) == 1


def test_tokenize_and_detokenize_have_vllms_shapes(http, engine):
    reply = http.post(
        "/tokenize", json={"prompt": "a b<|im_end|>", "return_token_strs": True}
    ).json()
    tokens, spelled = [64, 293, IM_END], ["a", "Ġb", "<|im_end|>"]
    assert reply == {
        "count": 3,
        "max_model_len": MAX_MODEL_LEN,
        "tokens": tokens,
        "token_strs": spelled,
    }
    assert http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "a b<|im_end|>"}
    assert http.post("/detokenize", json={"tokens": [-1]}).json()["error"]["param"] == "tokens"
    assert http.post("/tokenize", json={"prompt": " a" * 9999}).json()["count"] == 9999

    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "f"}}]}
    http.post("/v1/chat/completions", json=body)
    assert http.post("/tokenize", json=body).json()["tokens"] == engine.requests[0].prompt
    history = http.post("/tokenize", json=body | {"add_generation_prompt": False}).json()["tokens"]
    assert history == engine.requests[0].prompt[:-3]
