import pytest

from support.harness import ScriptedEngine, write_granite_checkpoint
from tests.server.grammar.follower import Follower
from warpdecode.options import ServerOptions
from warpdecode.server.prompt.served_model import load_served_model


@pytest.fixture(scope="package")
def follower(model, qwen_folder):
    return Follower(model, qwen_folder, ScriptedEngine().info.vocab_size)


@pytest.fixture(scope="package")
def bytewise(tmp_path_factory):
    folder = write_granite_checkpoint(tmp_path_factory.mktemp("granite"))
    return Follower(load_served_model(ServerOptions(folder, "test-model")), folder, 300)
