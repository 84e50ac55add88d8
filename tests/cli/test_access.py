"""Who may use the server: the flags that say so, and what browsers are told."""

import asyncio

import httpx
import pytest
from typer.testing import CliRunner

from support import harness
from tests.cli.test_operations import COMPLETIONS, Engine, served
from warpdecode.cli import hub, main, serve
from warpdecode.options import ServerOptions
from warpdecode.protocol import StartupError

LOCAL = [
    "http://localhost",
    "https://localhost:3000",
    "http://tauri.localhost",
    "http://127.0.0.1:5173",
    "http://127.8.9.10",
    "http://[::1]:8080",
    "vscode-webview://1a2b3c",
    "vscode-file://vscode-app",
    "app://obsidian.md",
    "tauri://localhost",
    "file://",
]
FOREIGN = [
    "https://other.example",
    "null",
    "",
    "http://localhost.evil.example",
    "http://localhost:80.evil.example",
    "http://localhost@evil.example",
    "http://evil.example/.localhost",
    "http://notlocalhost",
    "http://127.0.0.1.evil.example",
    "http://127a0a0a1",
    "http://192.168.0.2",
    "http://[::1].evil.example",
    "webapp://x",
    "chrome-extension://abc",
    "http://chat.example",
    "https://chat.example:8443",
]
ALLOW = "access-control-allow-origin"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,x-stainless-os",
    "Access-Control-Request-Private-Network": "true",
}


@pytest.fixture
def options_of(qwen, monkeypatch):
    """Run the command up to where it would listen, and return the server's options."""
    seen = []

    async def run_server(options, *_):
        seen.append(options)

    def run(*flags, variable=None):
        command, env = ["serve", str(qwen), *flags], {"WARPDECODE_API_KEY": variable}
        assert CliRunner().invoke(main.app, command, env=env, catch_exceptions=False).exit_code == 0
        return seen.pop()

    monkeypatch.setattr(serve, "run_server", run_server)
    return run


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "", "::", "192.0.2.1"])
def test_beyond_loopback_needs_a_key_or_the_flag(options_of, monkeypatch, host):
    assert options_of("--host", host, "--no-api-key").no_api_key
    assert options_of("--host", host, variable="k").api_keys == ("k",)
    monkeypatch.setattr(hub, "find_model", lambda *_: pytest.fail("It began to download."))
    with pytest.raises(StartupError, match=r"-e WARPDECODE_API_KEY.*--no-api-key"):
        options_of("--host", host)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost", "::1"])
def test_loopback_needs_no_key(options_of, host):
    assert options_of("--host", host).api_keys == ()


def test_the_flag_gives_several_keys_and_the_variable_one(options_of):
    assert options_of("--api-key", "a", "--api-key", "b c", variable="d").api_keys == ("a", "b c")
    assert options_of(variable="two words,or:more").api_keys == ("two words,or:more",)


def test_a_key_contradicts_no_api_key(options_of):
    with pytest.raises(StartupError, match="contradicts --api-key"):
        options_of("--no-api-key", "--api-key", "k")
    with pytest.raises(StartupError, match="contradicts WARPDECODE_API_KEY"):
        options_of("--no-api-key", variable="k")


@pytest.mark.parametrize("key", ["", " ", "secret\n", "secrét"])
def test_a_key_that_no_client_could_send_stops_start_up(options_of, key):
    with pytest.raises(StartupError, match="must be printable ASCII, not empty"):
        options_of("--api-key", "good", "--api-key", key)


def test_origins_are_spelled_as_browsers_spell_them(options_of):
    values = ["HTTPS://Chat.Example/", '["https://a.example:443", "http://b:443/"]', "*", "[]"]
    options = options_of(*(f"--allowed-origins={value}" for value in values))
    expected = ("https://chat.example", "https://a.example", "http://b:443", "*")
    assert options.allowed_origins == expected


@pytest.mark.parametrize(
    "value",
    ["a.example", "https://a/chat", "https://*.a", "http://a,http://b", "[http://a]", "[1]", ""],
)
def test_what_is_no_origin_stops_start_up(options_of, value):
    with pytest.raises(StartupError, match="--allowed-origins"):
        options_of("--allowed-origins", value)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return harness.write_byte_checkpoint(tmp_path_factory.mktemp("bytes"))


def test_without_a_key_a_foreign_page_gets_403(folder):
    with served(folder, allowed_origins=("https://chat.example",)) as (engine, http):
        for origin in FOREIGN:
            headers = {"Origin": origin, "Content-Type": "text/plain"}
            for reply in (
                http.post(COMPLETIONS, content='{"prompt": "a"}', headers=headers),
                http.get("/metrics", headers=headers),
                http.options(COMPLETIONS, headers=headers | PREFLIGHT),
            ):
                assert reply.status_code == 403 and ALLOW not in reply.headers, origin
                assert "--allowed-origins" in reply.json()["error"]["message"]
    assert not engine.requests


@pytest.mark.parametrize("keys", [(), ("k",)])
def test_local_and_named_pages_get_cors(folder, keys):
    with served(folder, api_keys=keys, allowed_origins=("https://chat.example",)) as (engine, http):
        engine.script = [1]
        for origin in [*LOCAL, "https://chat.example"]:
            asked = http.options(COMPLETIONS, headers={"Origin": origin} | PREFLIGHT)
            assert (asked.status_code, asked.headers[ALLOW]) == (200, origin)
            assert asked.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
            assert asked.headers["access-control-allow-private-network"] == "true"
            body = {"prompt": "a", "max_tokens": 1, "stream": True}
            reply = http.post(COMPLETIONS, json=body, headers={"Origin": origin, "x-api-key": "k"})
            assert (reply.status_code, reply.headers[ALLOW]) == (200, origin)
            assert reply.headers["access-control-expose-headers"] == "x-request-id, Retry-After"
            bare = http.options(COMPLETIONS, headers={"Origin": origin, "x-api-key": "k"})
            assert (bare.status_code, bare.headers[ALLOW]) == (204, origin)
        assert ALLOW not in http.post(COMPLETIONS, json=body, headers={"x-api-key": "k"}).headers


def test_a_star_allows_every_page(folder):
    with served(folder, allowed_origins=("*",)) as (_, http):
        reply = http.get("/v1/models", headers={"Origin": "https://other.example"})
    assert (reply.status_code, reply.headers[ALLOW]) == (200, "*")


def test_with_a_key_errors_have_cors_and_the_key_alone_decides(folder):
    with served(folder, api_keys=("k",)) as (engine, http):
        foreign = http.get("/v1/models", headers={"Origin": FOREIGN[0], "x-api-key": "k"})
        assert foreign.status_code == 200 and ALLOW not in foreign.headers
        engine.submit = None
        for key, status in [("wrong", 401), ("k", 500)]:
            headers = {"Origin": LOCAL[0], "x-api-key": key}
            reply = http.post(COMPLETIONS, json={"prompt": "a"}, headers=headers)
            assert (reply.status_code, reply.headers[ALLOW]) == (status, LOCAL[0])


@pytest.mark.parametrize(
    ("host", "options", "status"),
    [
        ("rebound.example:8000", {}, 403),
        ("127.0.0.1.rebound.example:8000", {}, 403),
        ("localhost.rebound.example.:8000", {}, 403),
        ("rebound.example:8000", {"allowed_origins": ("http://rebound.example:8000",)}, 200),
        ("node.example:8000", {"no_api_key": True}, 200),
        ("node.example:8000", {"host": "node.example"}, 200),
        ("proxy.example", {}, 200),
        ("proxy.example:8443", {}, 200),
        ("host.docker.internal:8000", {}, 200),
        ("LOCALHOST:8000", {}, 200),
        ("laptop:8000", {}, 200),
        ("[::1]:8000", {}, 200),
    ],
)
def test_a_name_that_was_rebound_to_loopback_gets_403(folder, host, options, status):
    async def get():
        app = serve.build_app(ServerOptions(folder, "tiny", **options), Engine())
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:  # No socket.
            return await http.get("http://127.0.0.1:8000/v1/models", headers={"Host": host})

    assert asyncio.run(get()).status_code == status
