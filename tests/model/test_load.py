"""Loading weights: stored or random, and from files that are damaged."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import CONFIGS, change_tensors, write_tiny
from support.driving import GREEDY, cpu_engine, random_tokens, run, tokens_of
from warpdecode.engine.startup.build import start_engine
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.options import EngineOptions
from warpdecode.protocol import Request, StartupError

EXPERT = "model.layers.1.mlp.experts.7.up_proj.weight"


@pytest.fixture
def copy(qwen, tmp_path):
    return shutil.copytree(qwen, tmp_path / "a model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({EXPERT: None}, f"{EXPERT} is missing"),
        ({"lm_head.weight": None}, "lm_head.weight is missing"),
        ({EXPERT: torch.ones(64, 24)}, rf"{EXPERT} has shape \[64, 24\].*implies \[24, 64\]"),
        ({EXPERT: torch.ones(1, 64)}, "has shape"),
        ({EXPERT: torch.ones(24, 64).to(torch.float8_e4m3fn)}, f"{EXPERT}_scale is missing"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(96)}, "q_proj.bias has no place"),
    ],
    ids=["missing", "no head", "transposed", "broadcastable", "fp8", "extra"],
)
def test_a_wrong_tensor_stops_start_up_by_name(copy, changes, message):
    change_tensors(copy, changes)
    with pytest.raises(StartupError, match=message):
        cpu_engine(copy)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "Shard model-00002-of.* is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "model-00002.*cut off"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"), "LFS pointer"),
    ],
    ids=["missing", "cut off", "pointer"],
)
def test_a_bad_shard_stops_start_up_by_name(tmp_path, damage, message):
    write_tiny(tmp_path, "qwen3_moe", {"max_shard_size": "100KB"})
    damage(next(tmp_path.glob("model-00002-*")))
    with pytest.raises(StartupError, match=message):
        cpu_engine(tmp_path)


def test_a_broken_link_to_the_weights_is_named_as_one(copy):
    (copy / "model.safetensors").unlink()
    (copy / "model.safetensors").symlink_to("blob")
    with pytest.raises(StartupError, match=r"model\.safetensors is missing: it is a link to blob"):
        cpu_engine(copy)


def test_a_pickle_is_named_and_not_read(copy):
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(StartupError, match=r"pytorch_model\.bin, but only safetensors"):
        cpu_engine(copy)


def test_a_model_too_large_is_refused_before_its_download():
    options = EngineOptions(CONFIGS / "Qwen3-Coder-480B-A35B-Instruct", device="cpu")
    with pytest.raises(StartupError, match=r"too large for the CPU: its weights take 1788\.7 GiB"):
        start_engine(options, fetch=lambda: pytest.fail("it was downloaded"))


def test_dummy_weights_spread_tokens_over_the_experts(monkeypatch):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 32, "num_attention_heads": 4}
    overrides = sizes | {"vocab_size": 4096}
    engine = cpu_engine(
        CONFIGS / "Qwen3-30B-A3B", load_format="dummy", hf_overrides=overrides, max_total_tokens=512
    )
    active, experts_add = [], ReferenceKernels.experts_add

    def count(self, x, routing, *args):
        active.append(len(routing.ids.unique()))
        experts_add(self, x, routing, *args)

    monkeypatch.setattr(ReferenceKernels, "experts_add", count)
    requests = [Request(str(i), random_tokens(8, i, 4096), 6, GREEDY) for i in range(8)]
    outputs = [token for deltas in run(engine, *requests) for token in tokens_of(deltas)]
    uniform = 128 * (1 - (1 - 8 / 128) ** 8)
    assert sum(active[-48:]) / 48 == pytest.approx(uniform, rel=0.05)
    assert len(set(outputs)) > 40


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    "name", [EXPERT, "model.embed_tokens.weight", "model.layers.0.self_attn.k_norm.weight"]
)
def test_a_value_that_is_not_finite_stops_start_up_by_name(copy, name, junk):
    tensor = load_file(copy / "model.safetensors", backend="pread")[name]
    tensor.view(-1)[-2] = junk
    change_tensors(copy, {name: tensor})
    with pytest.raises(StartupError, match=rf"{name} holds NaN or infinity, in .*model\.safet"):
        cpu_engine(copy)


def test_a_value_too_large_for_the_dtype_stops_start_up(copy):
    change_tensors(copy, {"model.norm.weight": torch.full((64,), torch.finfo().max)})
    with pytest.raises(StartupError, match=r"model\.norm\.weight overflows torch\.bfloat16"):
        cpu_engine(copy, dtype="bfloat16")


def test_a_shard_whose_second_half_is_nan_is_named(tmp_path):
    write_tiny(tmp_path, "qwen3_moe", {"max_shard_size": "100KB"})
    shard = next(tmp_path.glob("model-00002-*"))
    data = shard.read_bytes()
    shard.write_bytes(data[: len(data) // 2].ljust(len(data), b"\xff"))
    with pytest.raises(StartupError, match=f"holds NaN or infinity, in .*{shard.name}"):
        cpu_engine(tmp_path)


@pytest.mark.parametrize("format", ["fp8", "mxfp8", "nvfp4", "mxfp4"])
def test_quantising_hides_no_nan_or_infinity(tmp_path, format):
    write_tiny(tmp_path, "qwen3_moe", moe_intermediate_size=32)
    for junk in (torch.nan, torch.inf, -torch.inf):
        tensor = torch.ones(32, 64)
        tensor[17, 40] = junk
        change_tensors(tmp_path, {EXPERT: tensor})
        with pytest.raises(StartupError, match=f"{EXPERT} holds NaN or infinity"):
            cpu_engine(tmp_path, quantization=format)
