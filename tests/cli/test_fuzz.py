"""Schemathesis builds valid and invalid requests for every route of the real server."""

import json

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode

from support.checkpoints import CONFIGS
from support.serving import serving

TEMPLATE = CONFIGS.parent / "qwen" / "chat_templates" / "qwen3.jinja"  # With tools and thinking.
NUM_EXAMPLES = 6
SHORT = {"max_tokens": 2, "max_completion_tokens": 2, "max_output_tokens": 2}
TEXT, MESSAGES = {"prompt": "a"}, {"messages": [{"role": "user", "content": "a"}]}
GOOD_BODIES = {
    "/v1/chat/completions": MESSAGES,
    "/v1/completions": TEXT,
    "/v1/responses": {"input": "a"},
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/tokenize": MESSAGES,
    "/detokenize": {"tokens": [1]},
}


@pytest.fixture(scope="module")
def server(qwen):
    context = ["--hf-overrides", '{"max_position_embeddings": 2048}']
    with serving(qwen, "--device", "cpu", "--chat-template", TEMPLATE, *context) as server:
        yield server


def shortened(body):
    """Keep a bad limit on the reply's length, but not one that would only take time."""
    limits = {name: body.get(name) for name in SHORT}
    missing = {k: 2 for k, v in limits.items() if v is None}
    numbers = {k: v for k, v in limits.items() if type(v) in (int, float)}
    return body | missing | {k: type(v)(2) for k, v in numbers.items() if v > 2 and v % 1 == 0}


def test_a_long_limit_is_shortened_though_it_is_written_as_a_float():
    sent = [None, 900, 900.0, 900.5, -1, "900"]
    kept = [shortened({"max_tokens": value})["max_tokens"] for value in sent]
    assert json.dumps(kept) == '[2, 2, 2.0, 900.5, -1, "900"]'


def fuzz(operation, mode, http):
    @seed(0)
    @settings(
        max_examples=NUM_EXAMPLES,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode))
    def run(case):
        fields = case.body if isinstance(case.body, dict) else {}
        if isinstance(case.body, dict):
            case.body = shortened(fields)
        case.call_and_validate(checks=[schemathesis.checks.not_a_server_error], timeout=60)
        # One bad field refuses a whole body, so each also goes alone, to get as far as it can.
        for name, value in fields.items():
            body = json.dumps(shortened(GOOD_BODIES[case.path] | {name: value}))
            reply = http.post(case.path, content=body)
            assert reply.status_code in (200, 400), (body, reply.text)

    run()


def test_no_generated_request_gets_a_5xx_or_stops_the_server(server):
    root = server.url.removesuffix("/v1")
    schema = schemathesis.openapi.from_url(f"{root}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    others = {"/v1/models", "/v1/models/{name}", "/health", "/metrics", "/version"}
    assert {op.path for op in operations} == {*GOOD_BODIES, *others}
    with httpx.Client(base_url=root, timeout=60, trust_env=False) as http:
        for operation in operations:
            fuzz(operation, GenerationMode.POSITIVE, http)
            if operation.body:
                fuzz(operation, GenerationMode.NEGATIVE, http)
        for path, body in GOOD_BODIES.items():
            assert http.post(path, json=body | SHORT).status_code == 200
    metrics = server.metrics()
    assert metrics["vllm:request_success_total length"] > 50  # Many did reach the engine.
    assert not metrics["vllm:request_success_total error"] and "Traceback" not in server.log
