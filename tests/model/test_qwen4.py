"""Qwen4 against Transformers, each way in which it is stored, and where its n-gram table goes."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import CONFIGS, END_TOKEN, QWEN4, change_tensors, edit_config, write_tiny
from tests.model import test_hybrid
from tests.model.test_draft import assert_drafts_match, draft_logits
from tests.model.test_hybrid import IDS, WIDE, assert_matches, load_model, logits_of, pack
from tests.model.test_published import listed_tensors
from warpdecode.engine.startup import device, memory
from warpdecode.model import load, source
from warpdecode.model.config import load_config
from warpdecode.model.load import Loader
from warpdecode.model.parallel import ALONE, Rank
from warpdecode.options import EngineOptions
from warpdecode.protocol import StartupError
from warpdecode.weights.checkpoint import Entry
from warpdecode.weights.formats import E4M3

PUBLISHED, GIB = CONFIGS / "Qwen4-35B-A3B", 2**30
HASHES = "model.layers.1.ple.ple_embedding"
TABLE = f"{HASHES}.ngram_embedding"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FLASH_NEXT = {
    "model_type": "qwen4_exp",
    "hidden_size": 2560,
    "ple_embed_dim": 2560,
    "hc_lowrank": 320,
    "num_hidden_layers": 48,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "ngram_vocab_size_base": 20_000_000,
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 640),
}


@pytest.fixture(autouse=True)
def end_tokens_inside_the_prompt(monkeypatch):
    """Alone, in pairs, and on each side of where the prefill is cut."""
    ids = IDS.index_fill(0, torch.tensor([0, 7, 8, 21, 22, 40, 42]), END_TOKEN)
    monkeypatch.setattr(test_hybrid, "IDS", ids)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("saved"), QWEN4[0], draft_head="random")


@pytest.mark.parametrize("family", QWEN4)
def test_the_model_and_its_draft_head_match_transformers(tmp_path, family):
    model = load_model(write_tiny(tmp_path, family, draft_head="random"))
    assert_matches(model, tmp_path)
    assert_drafts_match(draft_logits(model), tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"ple_layer_ids": [], "output_gate_type": "silu", "norm_topk_prob": False},
        {"ple_layer_ids": [1], "eos_token_id": [END_TOKEN, 3], "indexer_head_dim": 40},
    ],
    ids=["no table", "the table comes first"],
)
def test_config_variants_match_transformers(tmp_path, changes):
    assert_matches(load_model(write_tiny(tmp_path, QWEN4[1], **changes)), tmp_path)


def test_attention_is_dense_up_to_three_tokens_past_the_budget_and_not_after(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "dense")
    edit_config(folder, indexer_budget=len(IDS))
    errors = (logits_of(load_model(saved)) - logits_of(load_model(folder))).abs().amax(1)
    assert errors[:19].max() < 1e-5 and errors[19:].min() > 1e-3


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_release_with_packed_experts_and_an_fp8_table_matches_its_twin(tmp_path, format):
    sizes = WIDE | {"num_hidden_layers": 3, "full_attention_interval": 3}
    twin = write_tiny(tmp_path / "twin", QWEN4[0], draft_head="random", **sizes)
    folder, values = shutil.copytree(twin, tmp_path / "published"), {}
    tensors = load_file(twin / "model.safetensors", backend="pread")
    for name, tensor in list(tensors.items()):
        if ".experts." in name:
            stored, values[name] = pack(name, tensor, format)
            tensors |= stored
        elif name.startswith(TABLE):
            tensors[name] = (tensor / 0.03).to(E4M3)
            values[name] = tensors[name].float() * 0.03
    tensors[f"{TABLE}.weight_scale"] = torch.tensor([0.03])
    change_tensors(twin, values)
    change_tensors(folder, dict.fromkeys(tensors) | {
        re.sub("^model", "model.language_model", name): tensor for name, tensor in tensors.items()
    })  # fmt: skip
    text = json.loads((folder / "config.json").read_text())
    text["layer_types"][-1] = "full_attention"
    outer = {"model_type": "qwen4_moe", "text_config": text, "quantization_config": FP8}
    (folder / "config.json").write_text(json.dumps(outer))
    model = load_model(folder)
    assert model.weights.packed_formats() == [format]
    assert model.weights.layers[1].mixer.ngrams.table.data.dtype == E4M3
    assert_matches(model, twin)
    assert_drafts_match(draft_logits(model), twin)


def test_ranks_hold_each_row_of_the_table_once_whether_it_is_in_shards_or_not(saved, tmp_path):
    tensors = load_file(saved / "model.safetensors")
    names = [f"{TABLE}.shard_{index}.weight" for index in range(12)]
    whole, single = torch.cat([tensors[n] for n in names]), shutil.copytree(saved, tmp_path / "one")
    change_tensors(single, dict.fromkeys(names) | {f"{TABLE}.weight": whole[:-1]})
    edit_config(single, make_ngram_vocab_size_divisible_by=len(whole) - 1)  # An odd count.
    for folder, rows in ((saved, whole), (single, whole[:-1])):
        layers = (load_model(folder, rank=Rank(index, 2)).weights.layers for index in range(2))
        tables = [each[1].mixer.ngrams.table for each in layers]
        assert sum(len(table.data) for table in tables) == len(rows)
        assert torch.equal(sum(t.rows(torch.arange(len(rows))) for t in tables), rows.float())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{TABLE}.shard_3.weight": None}, "192 rows up to .*shard_2.* imply 768"),
        ({f"{TABLE}.shard_0.weight": None}, "shard_0.weight is missing"),
        ({f"{TABLE}.shard_0.weight": torch.ones(63, 8).bfloat16()}, "767 rows .* wrong height"),
        ({f"{TABLE}.shard_0.weight": torch.ones(192, 8).bfloat16()}, "896 rows .* wrong height"),
        ({f"{TABLE}.shard_3.weight": torch.ones(64, 9).bfloat16()}, r"shard_3.weight has shape"),
        ({f"{TABLE}.shard_3.weight": torch.ones(64, 8).to(E4M3)}, "shard_3.weight has type F8"),
        ({f"{TABLE}.shard_11.weight": torch.full((64, 8), torch.nan).bfloat16()}, "11.* holds NaN"),
        ({f"{HASHES}.ngram_heads_vocab_sizes": torch.zeros(6).long()}, "rows that cannot exist"),
        ({f"{HASHES}.layer_multipliers": torch.ones(3)}, "multipliers has type F32, not I64"),
        ({f"{HASHES}.layer_multipliers": torch.ones(2).long()}, r"multipliers has shape \[2\]"),
        (
            pack(
                "model.hyper_connection_mixer.input_mix_weight_up.weight",
                torch.ones(256, 48),
                "fp8-channel",
            )[0],
            "hyper_connection_mixer is quantised",
        ),
    ],
    ids=["gap", "first", "short", "long", "shape", "type", "nan", "sizes", "float", "count", "mix"],
)
def test_a_wrong_tensor_is_refused_by_name(saved, tmp_path, changes, message):
    folder = shutil.copytree(saved, tmp_path / "copy")
    change_tensors(folder, changes)
    with pytest.raises(StartupError, match=message):
        load_model(folder)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"hc_count": 2}, "hc_count is 2"),
        ({"indexer_compress_ratio": 8}, "indexer_compress_ratio is 8"),
        ({"indexer_budget": 30}, "indexer_budget must be a multiple of 4"),
        ({"indexer_head_dim": 32}, "indexer_head_dim must be at least the 64"),
        ({"model_type": "qwen4_exp", "indexer_budget": None}, "indexer_budget is missing"),
        ({"ple_layer_ids": [2, 3]}, r"ple_layer_ids may list one layer.* \[2, 3\] and 248044"),
        ({"ple_layer_ids": [4]}, "ple_layer_ids must name a layer with linear_attention"),
        ({"ple_embed_dim": 100}, "ple_embed_dim must"),
        ({"output_gate_type": "tanh"}, "output_gate_type is 'tanh'"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(overrides, message):
    with pytest.raises(StartupError, match=message):
        load_config(PUBLISHED, overrides)


def test_only_the_text_models_own_end_token_stops_ngrams(tmp_path):
    folder, stops = shutil.copytree(PUBLISHED, tmp_path / "copy"), [248046, 248044]
    edit_config(folder, eos_token_id=stops)
    assert load_config(folder, {"eos_token_id": stops}).streams.end_id == 248044
    text = json.loads((folder / "config.json").read_text())["text_config"]
    for wrong in (None, -1, "248044"):
        edit_config(folder, text_config=text | {"eos_token_id": wrong})
        with pytest.raises(StartupError, match="needs an eos_token_id"):
            load_config(folder)


def test_a_gpu_refuses_a_longer_context_than_its_top_k_takes(monkeypatch):
    monkeypatch.setattr(device, "gpu_kernels", lambda *_: "kernels")
    config = load_config(PUBLISHED, {"max_position_embeddings": 2**22})
    choose = partial(device.choose_kernels, config, torch.device("cuda"))
    assert choose(EngineOptions(PUBLISHED, max_model_len=2**20)) == "kernels"
    with pytest.raises(StartupError, match="--max-model-len 1048576 or less"):
        choose(EngineOptions(PUBLISHED))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("indexer_head_dim", 136),
        ("indexer_n_heads", 6),
        ("indexer_budget", 4096),
        ("hc_lowrank", 8),
    ],
)
def test_a_gpu_refuses_sizes_that_its_kernels_do_not_take(name, value):
    config = load_config(PUBLISHED, {name: value})
    with pytest.raises(StartupError, match=f"The GPU kernels need .*{name}"):
        device.choose_kernels(config, torch.device("cuda"), EngineOptions(PUBLISHED))


def test_an_older_gpu_refuses_an_fp8_table_that_the_config_does_not_declare(monkeypatch):
    monkeypatch.setattr(source, "read_card", lambda _: SimpleNamespace(has_fp8=False))
    entries = {"table.weight": Entry(None, (8, 8), "F8_E4M3")}
    entries["table.weight_scale"] = Entry(None, (1,), "F32")
    checkpoint = SimpleNamespace(entries=entries, read=lambda _: torch.ones(1))
    stored = load._Stored(None, source.META, checkpoint)
    stored.device = torch.device("cuda")
    with pytest.raises(StartupError, match=r"FP8 needs a GPU of compute capability 8\.9"):
        stored.table("table", 8, 8)


def test_every_listed_tensor_has_its_place():
    config = load_config(PUBLISHED)
    entries = listed_tensors(PUBLISHED, config)
    [name] = (name for name in entries if "shard_S" in name)
    entries |= dict.fromkeys((name.replace("_S", f"_{i}") for i in range(128)), entries.pop(name))

    def read(name):  # Sixteen heads fill the 128 shards.
        values = torch.arange(16) if "offsets" in name else torch.ones(entries[name].shape).long()
        return values * 10_000_200

    checkpoint = SimpleNamespace(entries=entries, read=read)
    loader = Loader(config, torch.bfloat16, table_on_host=True)
    assert loader.verify(checkpoint) == loader.weight_bytes()


@pytest.mark.parametrize(
    ("overrides", "billions", "table_gib"), [({}, 35.0, 38), (FLASH_NEXT, 125.7, 95)]
)
def test_a_model_has_its_published_size(overrides, billions, table_gib):
    loader = Loader(
        replace(load_config(PUBLISHED, overrides), has_draft_head=False), torch.bfloat16
    )
    rest = replace(loader, table_on_host=True).weight_bytes()
    assert (round(rest / 2e9, 1), (loader.weight_bytes() - rest) // GIB) == (billions, table_gib)


def placed(monkeypatch, card_gib, host_gib, overrides=None, **options):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (card_gib * GIB,) * 2)
    monkeypatch.setattr(memory, "describe", lambda _: "card")
    monkeypatch.setattr(memory, "host_available", lambda _: host_gib * GIB)
    budget = memory.MemoryBudget(torch.device("cuda"), EngineOptions(PUBLISHED, **options), ALONE)
    loader = Loader(load_config(PUBLISHED, overrides or {}), torch.bfloat16)
    loader, num_bytes = budget.place(loader, Loader.weight_bytes)
    return loader.table_on_host, num_bytes // GIB


def test_the_table_stays_on_a_card_that_has_as_much_again_for_the_kv_cache(monkeypatch):
    fp8, whole_card = {"quantization_config": FP8}, {"gpu_memory_utilization": 1}
    assert placed(monkeypatch, 160, 256, **whole_card) == (False, 67 + 38)
    assert placed(monkeypatch, 140, 40, **whole_card) == (True, 67)
    assert placed(monkeypatch, 80, 256, fp8, **whole_card) == (False, 36 + 19)
    assert placed(monkeypatch, 79, 256, fp8) == (True, 36)
    with pytest.raises(StartupError, match="too large for the card: its weights take 67"):
        placed(monkeypatch, 48, 256)


@pytest.mark.parametrize(
    ("host_gib", "options"),
    [
        (16, {}),
        (64, {"host_cache_gib": 48}),
        (256, {"num_engines": 4, "host_share_bytes": 16 * GIB}),
        (256, {"num_engines": 4, "host_share_bytes": 40 * GIB, "host_cache_gib": 96}),
    ],
    ids=["small host", "host cache", "engines", "both"],
)
def test_without_room_on_the_host_the_table_must_fit_the_card(monkeypatch, host_gib, options):
    fp8 = {"quantization_config": FP8}
    assert placed(monkeypatch, 79, host_gib, fp8, **options) == (False, 36 + 19)
    with pytest.raises(StartupError, match=r"table of 38.1 GiB, for which the host has only 16.0"):
        placed(monkeypatch, 79, host_gib, **options)
