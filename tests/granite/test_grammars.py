"""Forced calls and JSON schemas, sampled from the real Granite checkpoint over HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema_rs
import pytest

from support.serving import serving

pytestmark = pytest.mark.granite
NUM_REQUESTS = 20
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 16},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
        "units": {"type": "array", "items": {"enum": ["°C", "°F"]}, "maxItems": 2},
    },
    "required": ["city", "days", "units"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def sample(request):
    name = request.config.getoption("--granite")
    with serving(name, "--max-total-tokens", 4096) as server:

        def ask(body):
            reply = httpx.post(f"{server.url}/chat/completions", json=body, timeout=900)
            return reply.raise_for_status().json()["choices"][0]

        def ask_all(question, **fields):
            fields |= {"messages": [{"role": "user", "content": question}], "max_tokens": 200}
            bodies = [fields | {"temperature": 1, "seed": seed} for seed in range(NUM_REQUESTS)]
            with ThreadPoolExecutor(NUM_REQUESTS) as pool:
                return list(pool.map(ask, bodies))

        yield ask_all


def assert_valid_and_varied(texts):
    for text in texts:
        print(" ".join(text.split()))
        jsonschema_rs.validate(SCHEMA, json.loads(text))
    assert len(texts) == NUM_REQUESTS and len(set(texts)) > 1


def test_every_forced_call_is_valid(sample):
    tool = {"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}}
    choices = sample("Get the weather of a city that you like.", tools=[tool], tool_choice=tool)
    assert {choice["finish_reason"] for choice in choices} == {"tool_calls"}
    calls = [call["function"] for choice in choices for call in choice["message"]["tool_calls"]]
    assert {call["name"] for call in calls} == {"forecast"}
    assert_valid_and_varied([call["arguments"] for call in calls])


def test_every_reply_fits_the_schema(sample):
    output = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
    choices = sample("Plan a short trip, in JSON.", response_format=output)
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    assert_valid_and_varied([choice["message"]["content"] for choice in choices])
