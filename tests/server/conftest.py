import httpx
import openai
import pytest
import tokenizers

from support import harness
from warpdecode.options import ServerOptions
from warpdecode.server.prompt.served_model import load_served_model
from warpdecode.server.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def qwen_folder(tmp_path_factory):
    return harness.write_qwen_checkpoint(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def byte_folder(tmp_path):
    return harness.write_byte_checkpoint(tmp_path)


@pytest.fixture(scope="session")
def qwen(qwen_folder):
    """The library's own tokenizer, as the oracle."""
    return tokenizers.Tokenizer.from_file(str(qwen_folder / "tokenizer.json"))


@pytest.fixture(scope="package")
def model(qwen_folder):
    """Qwen's tokenizer takes a second to load, so the tests without a server have one copy."""
    return load_served_model(ServerOptions(qwen_folder, "test-model"))


@pytest.fixture
def tokenizer(model):
    return model.tokenizer


@pytest.fixture
def lengths(monkeypatch):
    """Of each text that is tokenized."""
    seen, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, t, **k: seen.append(len(t)) or encode(self, t, **k)
    )
    return seen


@pytest.fixture(scope="session")
def ids(qwen):
    """The tokens of each piece in turn, so that a test decides where tokens break."""
    return lambda *pieces: [i for piece in pieces for i in qwen.encode(piece).ids]


@pytest.fixture(scope="package")
def running(qwen_folder):
    engine = harness.ScriptedEngine()
    with harness.serve(harness.make_app(qwen_folder, engine)) as server:
        yield engine, server.url


@pytest.fixture(scope="package")
def running_coder(qwen_folder, running):
    """A second server over the same engine, with Qwen3-Coder's template."""
    template = harness.QWEN / "chat_templates" / "qwen3_coder.jinja"
    with harness.serve(harness.make_app(qwen_folder, running[0], chat_template=template)) as server:
        yield server.url


@pytest.fixture(scope="package")
def coder(running_coder):
    with httpx.Client(base_url=running_coder, trust_env=False, timeout=20) as client:
        yield client


@pytest.fixture
def engine(running):
    engine, _ = running
    engine.reset()
    yield engine
    # However a request ends, it must not leave a sequence in the engine.
    harness.wait_until(lambda: not engine.running)


@pytest.fixture(scope="package")
def http(running):
    with httpx.Client(base_url=running[1], trust_env=False, timeout=20) as client:
        yield client


@pytest.fixture(scope="package")
def client(running):
    transport = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{running[1]}/v1", api_key="unused", max_retries=0, http_client=transport
    ) as client:
        yield client


@pytest.fixture
def says(engine, ids):
    """Script the replies to the next requests."""

    def script(*replies):
        engine.set_context(2048)
        scripts = iter([[*ids(reply), harness.IM_END] for reply in replies])
        engine.script = lambda request: next(scripts)

    return script


@pytest.fixture
def prompt(engine, qwen):
    return lambda: qwen.decode(engine.requests[-1].prompt, skip_special_tokens=False)
