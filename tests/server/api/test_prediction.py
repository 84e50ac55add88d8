"""The `prediction` field, and what `usage` says of it."""

import pytest

from support.harness import IM_END, MAX_MODEL_LEN, VOCAB_SIZE

CHAT = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}
COMPLETIONS = "/v1/completions", {"prompt": "Hi"}


def post(http, route, content, **fields):
    prediction = {"type": "content", "content": content}
    return http.post(route[0], json=route[1] | {"prediction": prediction} | fields)


@pytest.fixture
def predicts(engine, monkeypatch):
    """Have the engine report every token as predicted, but for the end token and "!"."""
    submit = engine.submit

    def predicted(delta):
        count = sum(token not in (IM_END, 0) for token in delta.token_ids)
        return delta._replace(num_predicted_tokens=count)

    monkeypatch.setattr(engine, "submit", lambda r, send: submit(r, lambda d: send(predicted(d))))


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    "content", ["Hello, world!", [{"type": "text", "text": t} for t in ("Hel", "lo, world!")]]
)
def test_text_reaches_the_engine_as_tokens(http, engine, route, content):
    assert post(http, route, content, n=2).status_code == 200
    assert [request.prediction for request in engine.requests] == [[9707, 11, 1879, 0]] * 2


@pytest.mark.parametrize(("content", "expected"), [([5, 0], [5, 0]), ([], []), ("", [])])
def test_completions_take_token_ids_or_nothing(http, engine, content, expected):
    details = post(http, COMPLETIONS, content).json()["usage"]["completion_tokens_details"]
    assert engine.requests[0].prediction == expected
    assert details["rejected_prediction_tokens"] == len(expected)


@pytest.mark.parametrize("stream", [False, True])
def test_usage_splits_the_prediction_and_counts_only_what_was_returned(
    client, engine, ids, predicts, stream
):
    engine.script, engine.tokens_per_delta = [*ids(" a b c"), IM_END], 2
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    prediction = {"type": "content", "content": " a b c d e"}
    reply = client.chat.completions.create(
        model="any", n=2, prediction=prediction, **CHAT[1], **streaming
    )
    usage = (list(reply)[-1] if stream else reply).usage
    details = usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (6, 4)
    assert usage.completion_tokens == 8


def test_tokens_after_a_stop_string_do_not_count(http, engine, ids, predicts):
    engine.script, engine.tokens_per_delta = ids(" a b c d e"), 5
    reply = post(http, COMPLETIONS, " a b c d e", stop="b").json()
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == (" a ", 2)
    assert list(reply["usage"]["completion_tokens_details"].values()) == [2, 3]


def test_tokens_after_a_stop_string_do_not_stand_in_for_unpredicted_ones(
    http, engine, ids, predicts
):
    engine.script, engine.tokens_per_delta = ids("!") * 5 + ids(" a b c d e"), 5
    usage = post(http, COMPLETIONS, " a b c d e", stop="b").json()["usage"]
    assert (usage["completion_tokens"], *usage["completion_tokens_details"].values()) == (7, 2, 3)


@pytest.mark.parametrize(
    ("route", "content", "problem"),
    [
        (CHAT, [1, 2], "Only /v1/completions takes token ids"),
        (CHAT, [{"type": "image_url"}], "only text"),
        (COMPLETIONS, 7, "must be a string"),
        (COMPLETIONS, [1, "a"], "each part must be"),
        (COMPLETIONS, [True], "each part must be"),
        (COMPLETIONS, None, "field required"),
        (COMPLETIONS, [VOCAB_SIZE], "outside the vocabulary"),
        (COMPLETIONS, [-1], "outside the vocabulary"),
        (COMPLETIONS, [1] * (MAX_MODEL_LEN + 1), "longer than the context"),
        (CHAT, "a " * 100_000, "longer than the context"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_prediction_is_refused_by_name(http, engine, route, content, problem):
    response = post(http, route, content)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "prediction.content")
    assert problem in error["message"] and not engine.requests
