"""The hybrid models against Transformers, and each way in which their checkpoints are stored."""

import json
import re
import shutil
from itertools import chain

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import CONFIGS, HYBRIDS, change_tensors, edit_config, oracle, write_tiny
from support.driving import random_tokens
from warpdecode.kernels.ops import Batch
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.model import load
from warpdecode.model.config import load_config
from warpdecode.model.parallel import ALONE, Rank
from warpdecode.model.rotary import rotary_table
from warpdecode.model.streams import model_class
from warpdecode.model.transformer import Transformer
from warpdecode.protocol import StartupError
from warpdecode.weights.checkpoint import Checkpoint
from warpdecode.weights.formats import FORMATS, Weight
from warpdecode.weights.quantize import quantize_into

CPU, PAGE_SIZE = torch.device("cpu"), 16
IDS = torch.tensor(random_tokens(96, 0))
# Wide enough for FP8's blocks of 128, which qwen3_next's groups of 192 rows then cross.
WIDE = {
    **dict.fromkeys(("hidden_size", "moe_intermediate_size"), 128),
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 32),
    "shared_expert_intermediate_size": 128,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "num_experts": 4,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
}
MIXERS = r"attn\.(in_proj_(qkv|z)|\w+_proj\.)"
# For each release: patterns of tensors' names with their formats, and whether the shared expert
# stays apart. The last three are what other quantisers' settings can give.
RELEASES = {
    "bf16": ({}, False),
    "Qwen's FP8": ({MIXERS: "fp8", r"experts?\.": "fp8"}, False),
    "NVIDIA's 35B": ({MIXERS: "fp8-channel", r"experts?\.|lm_head": "nvfp4"}, False),
    "NVIDIA's 122B": ({r"experts\.": "nvfp4"}, True),
    "every projection": ({"_proj|shared_expert_gate": "fp8"}, False),
    "shared down differs": ({r"shared_expert\.down|proj_(z|a)": "mxfp8"}, True),
    "shared gate and up differ": ({r"shared_expert\.(gate|up)|qkv|v_proj": "mxfp4"}, True),
}


def load_model(folder, quantization=None, rank=ALONE):
    config, checkpoint = load_config(folder), Checkpoint(folder)
    loader = load.Loader(config, torch.float32, load.target_format(config, quantization), rank)
    loader.verify(checkpoint)
    weights = loader.load_weights(checkpoint, CPU)
    return model_class(config)(
        config, weights, rotary_table(config, len(IDS), CPU), ReferenceKernels()
    )


def logits_of(model, forget=False):
    """Prefill in two parts. The KV has the first pages, and the state the rest."""
    pages = torch.arange(len(IDS) // PAGE_SIZE + model.num_state_pages(PAGE_SIZE)).int()[None]
    kv, state = pages.tensor_split([len(IDS) // PAGE_SIZE], dim=1)
    cache, rows = model.new_cache(pages.numel() * PAGE_SIZE), []
    for part in (range(23), range(23, len(IDS))):
        positions, live = torch.tensor(part).int(), torch.tensor([len(part)]).int()
        slots = torch.zeros_like(positions)
        batch = Batch(positions, slots, kv, PAGE_SIZE, live, prefills=(part,), state_table=state)
        rows.append(model.forward(IDS[positions], batch, cache))
        if forget:
            cache[:, :, len(IDS) :] = 0
    return model.logits(torch.cat(rows))


def assert_matches(model, folder):
    expected = oracle(folder)(IDS[None], use_cache=False).logits[0]
    assert expected.std() > 1
    torch.testing.assert_close(logits_of(model), expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module", params=HYBRIDS)
def saved(request, tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp(request.param), request.param)


def test_float32_logits_match_transformers(saved):
    assert_matches(load_model(saved), saved)


def test_a_lost_state_shows_in_the_logits_64_tokens_later(saved):
    model = load_model(saved)
    kept, lost = (logits_of(model, forget)[23 + 64 :] for forget in (False, True))
    assert (kept - lost).norm() > 0.1 * kept.norm()


@pytest.mark.parametrize("family", HYBRIDS)
def test_config_variants_match_transformers(tmp_path, family):
    """Only qwen3_next heeds norm_topk_prob. YaRN stretches the part of a head that turns."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    rope = yarn | {"rope_theta": 500.0, "mrope_interleaved": True, "mrope_section": [1, 1, 0]}
    changes = {
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "linear_attention"],
        "norm_topk_prob": False,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 3,
    }
    write_tiny(tmp_path, family, rope_parameters=rope, **changes)
    assert_matches(load_model(tmp_path), tmp_path)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The two families with a tensor for each expert, and qwen3_5_moe with fused ones."""
    folders = {name: write_tiny(tmp_path_factory.mktemp(name), name, **WIDE) for name in HYBRIDS}
    fused = {"save_original_format": False}
    return folders | {
        "fused": write_tiny(tmp_path_factory.mktemp("fused"), HYBRIDS[0], fused, **WIDE)
    }


def pack(name, tensor, format):
    """Return a matrix's or a stack's tensors in this format, and the values that they stand for."""
    height, width = tensor.shape[-2:]
    weights, blocks = [], FORMATS[format].splitting_at([height])
    for index, matrix in enumerate(tensor.view(-1, height, width)):
        weights.append(Weight.empty(blocks, height, width, None, CPU))
        # Unequal rows give unequal scales, so that a misplaced one shows.
        quantize_into(weights[-1], matrix * torch.linspace(1, 0.5 + index / 9, height)[:, None])
    suffixes = {"fp8": ("", "_scale_inv"), "nvfp4": ("", "_scale", "_scale_2")}
    stored = {}
    for index, suffix in enumerate(suffixes.get(format, ("", "_scale"))):
        each = [w.row_scales[0] if index == 2 else w.tensors[index] for w in weights]
        stored[name + suffix] = torch.stack(each) if tensor.ndim == 3 else each[0]
    return stored, torch.stack([w.dequantize(torch.float32) for w in weights]).view_as(tensor)


def publish(source, parent, formats):
    """Return a folder laid out as on the Hub, and a plain twin with the same values."""
    folder, twin = (shutil.copytree(source, parent / name) for name in ("published", "twin"))
    tensors = load_file(source / "model.safetensors")
    values = dict(tensors)
    for pattern, format in formats.items():
        for name in filter(re.compile(pattern).search, values):
            stored, values[name] = pack(name, values[name], format)
            tensors |= stored
    change_tensors(twin, values)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128] * 2})
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "qwen3_5_moe_text":
        outer = {"model_type": "qwen3_5_moe", "text_config": config}
        outer["quantization_config"] = config.pop("quantization_config")
        (folder / "config.json").write_text(json.dumps(outer))
        tensors = {n.replace("model.", "model.language_model."): t for n, t in tensors.items()}
        tensors["model.visual.blocks.0.attn.qkv.weight"] = torch.full((4, 4), torch.nan)
    tensors.setdefault("mtp.fc.weight", torch.full((4, 4), torch.nan))
    save_file(tensors, folder / "model.safetensors")
    return folder, twin


@pytest.mark.parametrize(
    ("layout", "release"),
    [(layout, release) for layout in HYBRIDS for release in RELEASES]
    + [("fused", release) for release in ("bf16", "Qwen's FP8", "NVIDIA's 122B")],
)
def test_a_release_matches_transformers_on_its_dequantized_twin(wide, tmp_path, layout, release):
    formats, is_apart = RELEASES[release]
    folder, twin = publish(wide[layout], tmp_path, formats)
    model = load_model(folder)
    assert_matches(model, twin)
    assert set(model.weights.packed_formats()) == set(formats.values())
    for layer in model.weights.layers:
        assert (layer.ffn.experts.sizes[0], bool(layer.ffn.experts.shared)) == (5, is_apart)


def values_of(*weights):
    return torch.cat([weight.dequantize(torch.float32) for weight in weights])


def sharded_tensors(weights):
    """Each tensor that ranks divide, and the axis along which they do."""
    deltanet, attention = (layer.mixer for layer in weights.layers)
    rule, (num_keys, num_heads, D) = deltanet.rule, deltanet.rule.sizes
    heights = [num_keys * D, num_keys * D, num_heads * D]
    rows = [
        *values_of(*deltanet.inputs).split([*heights, num_heads * D]),
        *rule.conv.split(heights),
    ]
    rows += [*values_of(deltanet.ba).chunk(2), rule.log_rate, rule.rate_bias]
    rows.append(values_of(*attention.inputs)[: 2 * attention.output.shape[1]])
    routed = weights.layers[0].ffn.experts
    experts = [routed, routed.shared] if routed.shared else [routed]
    columns = [values_of(deltanet.output), values_of(attention.output)]
    columns.append(values_of(*(each.down for each in experts)))
    columns.append(values_of(*(each.gate_up for each in experts)).view(10, -1))
    return [(tensor, 0) for tensor in rows] + [(tensor, 1) for tensor in columns]


def assert_shards_make_the_whole(folder, quantization=None):
    whole = load_model(folder, quantization).weights
    shards = [load_model(folder, quantization, Rank(index, 4)).weights for index in range(4)]
    for (expected, axis), *parts in zip(*map(sharded_tensors, [whole, *shards]), strict=True):
        assert torch.equal(torch.cat([tensor for tensor, _ in parts], axis), expected)
    kv = values_of(*whole.layers[1].mixer.inputs)[-128:].view(2, 2, 32, -1)
    for index, shard in enumerate(shards):  # Each of the 2 KV heads is on two ranks.
        own = values_of(*shard.layers[1].mixer.inputs)[-64:]
        assert torch.equal(own, kv[:, index // 2].flatten(0, 1))


@pytest.mark.parametrize("release", ["NVIDIA's 35B", "NVIDIA's 122B", "every projection"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_four_ranks_hold_the_whole_between_them(wide, tmp_path, family, release):
    assert_shards_make_the_whole(publish(wide[family], tmp_path, RELEASES[release][0])[0])


@pytest.mark.parametrize(("format", "bound"), [("fp8", 0.04), ("mxfp8", 0.04), ("nvfp4", 0.12)])
@pytest.mark.parametrize("layout", ["fused", "qwen3_next"])
def test_quantising_while_loading_rounds_the_large_matrices_alone(wide, layout, format, bound):
    plain, packed = (load_model(wide[layout], each).weights for each in (None, format))
    precise = [packed.head, packed.layers[0].mixer.ba]
    precise += [layer.ffn.router.weight for layer in packed.layers]
    for before, after in zip(chain(*plain.matrices()), chain(*packed.matrices()), strict=True):
        error = (values_of(after) - before.data).norm() / before.data.norm()
        if any(after is weight for weight in precise):
            assert error == 0
        else:
            assert after.format.name == format and 0 < error < bound
    assert_shards_make_the_whole(wide[layout], format)


LAYER = "model.layers.0"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.audio.weight": torch.ones(1)}, "model.audio.weight has no place"),
        ({f"{LAYER}.linear_attn.conv1d.bias": torch.ones(1)}, "conv1d.bias has no place"),
        ({f"{LAYER}.linear_attn.A_log": None}, "A_log is missing"),
        ({f"{LAYER}.linear_attn.dt_bias": torch.ones(5)}, r"dt_bias has shape \[5\]"),
        ({f"{LAYER}.linear_attn.A_log": torch.full((4,), torch.nan)}, "A_log holds NaN"),
        ({f"{LAYER}.mlp.shared_expert_gate.weight": None}, "shared_expert_gate.weight is missing"),
        (
            pack(f"{LAYER}.mlp.shared_expert.up_proj.weight", torch.ones(32, 64), "mxfp8")[0],
            "shared_expert.up_proj.weight is mxfp8.*must share a format",
        ),
    ],
    ids=["stray", "bias", "missing", "shape", "nan", "no gate", "formats"],
)
def test_a_wrong_tensor_is_refused_by_name(saved, tmp_path, changes, message):
    folder = shutil.copytree(saved, tmp_path / "copy")
    change_tensors(folder, changes)
    with pytest.raises(StartupError, match=message):
        load_model(folder)


def test_skipped_tensors_are_not_read(saved):
    names = [name for name, _ in Checkpoint(saved).tensors({"model.norm.weight"})]
    assert names == ["model.norm.weight"]


@pytest.mark.parametrize("format", [None, "fp8"])
def test_dummy_weights_spread_tokens_and_give_a_state_that_matters(monkeypatch, format):
    sizes = WIDE | {"num_experts": 64, "num_hidden_layers": 4, "vocab_size": 256}
    config = load_config(CONFIGS / "Qwen3.6-35B-A3B", sizes)
    loader = load.Loader(config, torch.float32, load.target_format(config, format))
    weights = loader.dummy_weights(CPU)
    model = Transformer(config, weights, rotary_table(config, len(IDS), CPU), ReferenceKernels())
    active, route = [], ReferenceKernels.route

    def count(*args):
        routing = route(*args)
        active.append(len(routing.ids[-8:, :-1].unique()))
        return routing

    monkeypatch.setattr(ReferenceKernels, "route", count)
    kept, lost = logits_of(model), logits_of(model, forget=True)
    assert sum(active) / len(active) == pytest.approx(64 * (1 - (7 / 8) ** 8), rel=0.1)
    assert 0.5 < kept.std() < 2 and not torch.equal(kept[-1], lost[-1])
