"""The draft head against Transformers' `MtpModel`, and each way in which it is stored or absent."""

import json
import shutil
from dataclasses import replace
from functools import partial
from itertools import chain

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import (
    CONFIGS,
    HYBRIDS,
    DraftOracle,
    change_tensors,
    edit_config,
    write_tiny,
)
from tests.engine.process.test_ranks import on_ranks  # noqa: F401
from tests.model.test_hybrid import (
    CPU,
    IDS,
    PAGE_SIZE,
    RELEASES,
    WIDE,
    assert_matches,
    load_model,
    logits_of,
    publish,
    values_of,
)
from warpdecode.engine.process.group import join_group
from warpdecode.files import INDEX, WEIGHTS
from warpdecode.kernels.ops import Batch
from warpdecode.model import load
from warpdecode.model.config import load_config
from warpdecode.model.draft import DraftModel
from warpdecode.model.parallel import Rank
from warpdecode.weights.checkpoint import Checkpoint
from warpdecode.weights.formats import PLAIN

TOKENS, DEPTH = IDS[:47].int(), 4  # The drafts cross into another page.


def batch_of(model, part, is_prefill):
    """The KV has the first pages, backwards, and the state the rest."""
    pages = torch.arange(len(IDS) // PAGE_SIZE + model.num_state_pages(PAGE_SIZE)).int()[None]
    kv, state = pages.tensor_split([len(IDS) // PAGE_SIZE], dim=1)
    positions, live = torch.tensor(part).int(), torch.tensor([len(part)]).int()
    slots, prefills = torch.zeros_like(positions), (part,) * is_prefill
    return Batch(positions, slots, kv.flip(1), PAGE_SIZE, live, False, prefills, state)


def draft_logits(model):
    """Prefill all but the last token in two parts, and draft greedily."""
    draft, last, rows = DraftModel(model), len(TOKENS) - 2, []
    cache = model.new_cache(len(IDS) + model.num_state_pages(PAGE_SIZE) * PAGE_SIZE)
    cache.fill_(torch.nan)
    for part in (range(23), range(23, last + 1)):
        batch = batch_of(model, part, is_prefill=True)
        x = model.forward(TOKENS[batch.positions], batch, cache)
        draft.remember(x, TOKENS[batch.positions + 1], batch, cache)
    x, token = x[-1:], TOKENS[-1:]
    for depth in range(DEPTH):
        batch = batch_of(model, range(last + depth, last + depth + 1), is_prefill=False)
        x = draft.forward(x, token, batch, cache, depth)
        rows.append(draft.logits(x))
        token = rows[-1].argmax(1).int()
    return torch.cat(rows)


def assert_drafts_match(logits, folder):
    expected = DraftOracle(folder).logits(TOKENS.tolist(), DEPTH)
    assert expected.std() > 1
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["random", "right"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_each_depth_matches_transformers(tmp_path, family, kind):
    write_tiny(tmp_path, family, draft_head=kind)
    assert_drafts_match(draft_logits(load_model(tmp_path)), tmp_path)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("saved"), HYBRIDS[0], draft_head="random")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    saves = {"separate": None, "fused": {"save_original_format": False}}
    return {
        name: write_tiny(tmp_path_factory.mktemp(name), HYBRIDS[0], save, "random", **WIDE)
        for name, save in saves.items()
    }


def sparing_the_head(release):
    return {rf"^(?!mtp).*({names})": format for names, format in RELEASES[release][0].items()}


# The experts' layout, the formats of the checkpoint, and those among the head's matrices.
LAYOUTS = {
    "3.5": ("separate", {}, {"bf16"}),
    "3.6": ("fused", {}, {"bf16"}),
    "Qwen's FP8": ("separate", RELEASES["Qwen's FP8"][0], {"bf16", "fp8"}),
    "NVIDIA's 35B": ("separate", sparing_the_head("NVIDIA's 35B"), {"bf16", "nvfp4"}),
    "NVIDIA's 122B": ("separate", sparing_the_head("NVIDIA's 122B"), {"bf16"}),
    "q, v and fc apart": (
        "fused",
        {"q_proj|mtp.fc": "fp8", "v_proj": "mxfp8"},
        {"bf16", "fp8", "mxfp8"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_release_matches_transformers_on_its_dequantized_twin(wide, tmp_path, layout):
    experts, formats, expected = LAYOUTS[layout]
    folder, twin = publish(wide[experts], tmp_path, formats)
    model = load_model(folder)
    assert {weight.format.name for weight in chain(*model.weights.draft.matrices())} == expected
    assert_drafts_match(draft_logits(model), twin)


def logits_of_each(folders, options, peers):
    join_group(CPU, rank := Rank(peers.rank, 2), peers)
    models = (replace(load_model(folder, rank=rank), rank=rank) for folder in folders)
    return [draft_logits(model).numpy() for model in models]


def test_two_ranks_match_transformers_in_each_layout(saved, wide, tmp_path, on_ranks):  # noqa: F811
    pairs = [(saved, saved)]
    for index, (experts, formats, _) in enumerate(LAYOUTS.values()):
        pairs.append(publish(wide[experts], tmp_path / f"layout{index}", formats))
    folders, twins = zip(*pairs, strict=True)
    ranks = on_ranks(2, partial(logits_of_each, folders), saved)
    first, second = (map(torch.tensor, each) for each in ranks)
    for logits, again, twin in zip(first, second, twins, strict=True):
        assert_drafts_match(logits, twin)
        assert torch.equal(logits, again)


@pytest.mark.parametrize("fp8_cache", [False, True])
def test_remembering_writes_what_the_whole_layer_would_and_no_more(saved, fp8_cache):
    scales = {f"mtp.layers.0.self_attn.{kind}_scale": torch.tensor(0.3) for kind in "kv"}
    folder = shutil.copytree(saved, saved.with_name(f"scaled-{fp8_cache}"))
    change_tensors(folder, scales)
    model = replace(load_model(folder), fp8_cache=fp8_cache)
    draft, batch = DraftModel(model), batch_of(model, range(20), is_prefill=True)
    x, ids = torch.randn(20, model.config.hidden_size), TOKENS[:20].clone()
    ids[3], before = -1, x.clone()
    few, whole = (model.new_cache(len(IDS)).zero_() for _ in range(2))
    draft.remember(x, ids, batch, few)
    draft.forward(x, ids, batch, whole, depth=0)
    assert torch.equal(x, before) and few[-1].float().any() and not few[:-1].float().any()
    torch.testing.assert_close(few.float(), whole.float())
    assert [weight.shape[0] for weight in draft.kv_model.weights.layers[0].mixer.inputs] == [
        3 * 2 * 16
    ]


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_right_head_mostly_drafts_the_greedy_token_of_a_model_whose_state_matters(
    tmp_path, family
):
    model = load_model(write_tiny(tmp_path, family, draft_head="right"))
    assert_matches(model, tmp_path)
    draft, batch = DraftModel(model), batch_of(model, range(len(IDS) - 1), is_prefill=True)
    cache = model.new_cache(len(IDS) + model.num_state_pages(PAGE_SIZE) * PAGE_SIZE)
    y = draft.forward(model.forward(IDS[:-1], batch, cache), IDS[1:].int(), batch, cache, depth=0)
    kept, lost = (logits_of(model, forget)[1:] for forget in (False, True))
    assert 0.7 < (draft.logits(y).argmax(1) == kept.argmax(1)).float().mean() < 0.98
    assert (kept - lost)[23:40].abs().amax(1).min() > 0.02


def test_a_head_that_is_turned_off_is_not_read_counted_or_cached(saved, tmp_path, caplog):
    folder = shutil.copytree(saved, tmp_path / "copy")
    model = load_model(folder)
    edit_config(folder, mtp_num_hidden_layers=0)
    change_tensors(folder, {"mtp.fc.weight": torch.full((64, 128), torch.nan)})
    plain = load_model(folder)
    assert plain.weights.draft is None and not caplog.records
    assert (len(plain.new_cache(1)), len(model.new_cache(1))) == (1, 2)
    assert torch.equal(logits_of(plain), logits_of(model))


@pytest.mark.parametrize("name", ["mtp.norm.weight", "mtp.layers.0.self_attn.k_scale"])
def test_a_head_with_a_nan_is_left_out_with_one_line(saved, tmp_path, caplog, name):
    folder = shutil.copytree(saved, tmp_path / "copy")
    change_tensors(folder, {name: torch.full((64,), torch.nan)})
    assert load_model(folder).weights.draft is None
    [line] = caplog.messages
    assert f"without the draft head: the checkpoint's tensor {name} " in line and "NaN" in line


def test_a_head_in_a_file_beside_the_single_one_is_read_if_the_index_lists_both(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "copy")
    head = {name: t for name, t in load_file(saved / WEIGHTS).items() if name.startswith("mtp.")}
    change_tensors(folder, dict.fromkeys(head))
    save_file(head, folder / "mtp.safetensors")

    def has_head(*files):
        (folder / INDEX).write_text(json.dumps({"weight_map": dict(enumerate(files))}))
        return bool(load_model(folder).weights.draft)

    assert has_head(WEIGHTS, "mtp.safetensors")
    assert not has_head(WEIGHTS, "absent.safetensors")
    assert not has_head("merged.safetensors", "mtp.safetensors") and not has_head(5)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (None, "mtp.fc.weight is missing"),
        ({"mtp.layers.0.mlp.experts.7.up_proj.weight": None}, "7.up_proj.weight is missing"),
        ({"mtp.fc.weight": torch.ones(64, 128).int()}, "mtp.fc.weight has type I32"),
        ({"mtp.norm.weight": torch.ones(5)}, "mtp.norm.weight has shape [5]"),
        ({"mtp.embed_tokens.weight": torch.ones(1)}, "mtp.embed_tokens.weight has no place"),
    ],
    ids=["absent", "incomplete", "type", "shape", "stray"],
)
def test_a_head_that_cannot_be_read_is_left_out_with_one_line(
    saved, tmp_path, caplog, changes, reason
):
    folder = shutil.copytree(saved, tmp_path / "copy")
    own = [name for name in load_file(folder / "model.safetensors") if name.startswith("mtp.")]
    change_tensors(folder, changes or dict.fromkeys(own))
    model = load_model(folder)
    [line] = caplog.messages
    assert "without the draft head" in line and reason in line
    assert model.weights.draft is None and len(model.new_cache(1)) == 1
    without = load.Loader(replace(model.config, has_draft_head=False), torch.float32).weight_bytes()
    assert load.Loader(model.config, torch.float32, PLAIN).verify(Checkpoint(folder)) == without


def test_qwen3_next_declares_its_head_in_the_index_alone(tmp_path):
    folder = shutil.copytree(CONFIGS / "Qwen3-Coder-Next", tmp_path / "copy")
    for name, has_head in (("lm_head.weight", False), ("mtp.fc.weight", True)):
        (folder / INDEX).write_text(json.dumps({"weight_map": {name: "shard.safetensors"}}))
        assert load_config(folder).has_draft_head == has_head
    assert not load_config(folder, {"mtp_num_hidden_layers": 0}).has_draft_head


def test_quantising_while_loading_rounds_the_heads_layer_as_any_other(wide):
    weights = load_model(wide["fused"], "fp8").weights
    (*dense, head, fc), experts = weights.draft.matrices()
    (*usual, _), usual_experts = replace(weights, layers=weights.layers[1:]).matrices()
    assert [w.format for w in dense + experts] == [w.format for w in usual + usual_experts]
    assert experts[0].format.name == "fp8" and fc.format == PLAIN and head is weights.head


@pytest.mark.parametrize("formats", [{}, {"lm_head": "mxfp8"}], ids=["plain", "packed"])
def test_a_gpu_drafts_through_a_4_bit_copy_of_the_output_head(wide, tmp_path, monkeypatch, formats):
    monkeypatch.setattr("warpdecode.model.source._drafts_in_4_bits", lambda device: True)
    monkeypatch.setattr("warpdecode.weights.quantize._PIECE", 1)  # The last piece is short.
    folder, twin = publish(wide["fused"], tmp_path, formats)
    model = load_model(folder)
    assert_matches(model, twin)
    shard = load_model(folder, rank=Rank(1, 2)).weights
    dummy = load.Loader(model.config, torch.float32).dummy_weights(CPU)
    for weights in (model.weights, shard, dummy):
        exact, rounded = values_of(weights.head), values_of(weights.draft.head)
        errors = (rounded - exact).norm(dim=1) / exact.norm(dim=1)
        assert weights.draft.head.format.name == "nvfp4" and 0 < errors.min() < errors.max() < 0.14


def test_an_output_head_that_nvfp4_cannot_hold_serves_the_drafts_as_it_is(saved):
    config = load_config(saved, {"hidden_size": 72})
    weights = load.Loader(config, torch.bfloat16).dummy_weights(torch.device("meta"))
    assert weights.draft.head is weights.head


def test_a_dummy_head_changes_no_other_weight_and_has_one_fc_on_all_ranks(saved):
    def drawn(index, has_draft_head):
        config = replace(load_config(saved), has_draft_head=has_draft_head)
        return load.Loader(config, torch.float32, rank=Rank(index, 2)).dummy_weights(CPU)

    first, second, plain = drawn(0, True), drawn(1, True), drawn(1, False)
    pairs = zip(chain(*second.matrices()), chain(*plain.matrices()), strict=True)
    assert plain.draft is None and all(torch.equal(a.data, b.data) for a, b in pairs)
    assert torch.equal(first.draft.join.fc.data, second.draft.join.fc.data)
