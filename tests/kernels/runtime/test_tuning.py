import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from support.checkpoints import CONFIGS
from tests.kernels.cards import with_card
from tests.kernels.rig import Rig
from warpdecode.check.models import SHAPES, forward_inputs, random_layers
from warpdecode.check.steps import Step
from warpdecode.cli.main import app
from warpdecode.cli.tune import _verify, forward_with, improve, neighbours
from warpdecode.kernels.attention.tiles import token_attention
from warpdecode.kernels.deltanet.chunked import deltanet_scan
from warpdecode.kernels.gemm import linear
from warpdecode.kernels.ops import Batch, Routing, State
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.kernels.runtime import tuned
from warpdecode.kernels.runtime.card import make_card
from warpdecode.kernels.runtime.tiles import Tile, tile_name
from warpdecode.kernels.runtime.tuned import load_tuned, save_tuned, tuned_path
from warpdecode.kernels.warp_decode import tiles
from warpdecode.model.config import load_config
from warpdecode.protocol import StartupError
from warpdecode.weights.formats import FORMATS, Weight

DOWN = (tiles.per_token_down, 1, 768, 8, FORMATS["fp8"], make_card("", (9, 0), 132, 2**17))
WINNERS = {tile_name(*DOWN): Tile(rows=16, depth=64, warps=2, form="per_token")}


def test_saved_tiles_replace_the_rules_for_their_own_shape_alone(tmp_path, triton_kernels):
    save_tuned(tmp_path / "new" / "tiles.json", WINNERS)
    launch = triton_kernels.with_tiles(load_tuned(tmp_path / "new" / "tiles.json")).launch
    assert launch.tile(*DOWN) == WINNERS[tile_name(*DOWN)]
    other = (*DOWN[1:-2], FORMATS["nvfp4"], DOWN[-1])
    assert launch.tile(DOWN[0], *other) == DOWN[0](*other)
    assert tuned_path("NVIDIA B200") != tuned_path("NVIDIA H100 80GB HBM3")


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: text.replace(b'"rows": 16', b'"rows": 17'),
        lambda _: b"[]",
        lambda _: b"{}",
        lambda _: b"\xff\xfe\x00",
    ],
    ids=["cut off", "edited", "a list", "no keys", "not text"],
)
def test_a_damaged_file_is_ignored_aloud(damage, tmp_path, caplog):
    save_tuned(path := tmp_path / "tiles.json", WINNERS)
    path.write_bytes(damage(path.read_bytes()))
    with caplog.at_level(logging.WARNING):
        assert load_tuned(path) == {}
    assert "is damaged" in caplog.text and str(path) in caplog.text


def test_a_stale_file_is_ignored_aloud_and_a_missing_one_quietly(tmp_path, caplog, monkeypatch):
    path = tmp_path / "tiles.json"
    assert load_tuned(path) == {} and not caplog.text
    save_tuned(path, WINNERS)
    monkeypatch.setattr(tuned.triton, "__version__", "0.1")
    assert load_tuned(path) == {} and "another version" in caplog.text


def test_the_search_walks_to_the_fastest_tile_and_passes_over_those_that_fail():
    name, start = tile_name(*DOWN), Tile(rows=2, warps=4, form="per_token")

    def used(tiles):
        return {name: tiles.get(name, start)}

    def measure(tiles):
        tile = used(tiles)[name]
        return float("inf") if tile.warps > 8 else 10 + abs(tile.rows - 16) + 16 / tile.warps

    timer = SimpleNamespace(used=used, prepare=lambda _: None, measure=measure)
    found = improve({}, timer, settled=set())
    assert found == {name: replace(start, rows=16, warps=8)}
    assert improve({}, timer, settled={name}) == {}


@pytest.mark.parametrize(
    ("num_rows", "forms"),
    [
        (4, {"per_token", "mma"}),
        (16, {"per_token", "mma", "tiled"}),
        (64, {"mma", "tiled"}),
    ],
)
def test_each_form_of_the_experts_leads_to_the_others(num_rows, forms):
    name = tile_name(tiles.warp_form, num_rows, 768, FORMATS["nvfp4"], 128)
    for form in forms:
        assert {tile.form for tile in neighbours(name, Tile(form=form))} == forms - {form}


def test_a_deltanet_tile_moves_within_its_head(triton_kernels):
    name = tile_name(deltanet_scan, 32, 64, triton_kernels.launch.card)
    for rows, moves in {16: {32}, 32: {16, 64}, 64: {32}}.items():
        assert {tile.rows for tile in neighbours(name, Tile(rows))} - {rows} == moves


@pytest.mark.parametrize(
    ("rule", "size", "moves"),
    [
        ((token_attention, 8, 4, 8, 128, 1, DOWN[-1]), "splits", (8, 34)),
        ((tiles.mma_gate_up, 8, 2048, FORMATS["fp8"], DOWN[-1]), "depth", (64, 256)),
    ],
    ids=["attention", "gate and up"],
)
def test_a_tile_that_is_cut_for_four_warps_keeps_them(rule, size, moves):
    tile = rule[0](*rule[1:])
    assert list(neighbours(tile_name(*rule), tile)) == [replace(tile, **{size: n}) for n in moves]


class WrongDeltaNet(ReferenceKernels):
    def deltanet(self, *args):
        return 1.1 * super().deltanet(*args)


def small_hybrid_layers():
    config = load_config(CONFIGS / "Qwen3.6-35B-A3B")
    deltanet = replace(config.deltanet, num_key_heads=2, num_value_heads=4, head_dim=16)
    config = replace(config, hidden_size=32, vocab_size=64, num_experts=9, expert_width=64)
    kernels, device = ReferenceKernels(torch.bfloat16), torch.device("cpu")
    return random_layers(replace(config, deltanet=deltanet), FORMATS["fp8"], kernels, device, 2)


@pytest.mark.parametrize("step", [Step((20,) * 3), Step.prompt(3, 20)], ids=str)
def test_a_hybrid_models_layers_are_timed_and_verified(step):
    model = small_hybrid_layers()
    assert forward_with(model, step)(model.kernels).isfinite().all()
    with pytest.raises(StartupError, match=f"{step}, deltanet did not match"):
        _verify(replace(model, kernels=WrongDeltaNet()), step)


def test_the_states_that_are_timed_beside_an_fp8_cache_fit_in_fp16():
    """Or the scan gives NaN, and every token then takes the same experts."""
    torch.manual_seed(0)
    model = replace(small_hybrid_layers(), fp8_cache=True)
    _, batch, cache = forward_inputs(model, Step((20,) * 8))
    assert State.within(cache, 16, 16, 0).pool[:, batch.state_table].half().isfinite().all()


@pytest.mark.parametrize("num_decode", [1, 16, 128, 0])
def test_two_models_share_no_tuned_tile_of_their_experts(num_decode, triton_kernels):
    def names(shape):
        launch = replace(triton_kernels.launch, run=lambda *args, **options: None)
        kernels = replace(triton_kernels, launch=launch).with_tiles({})
        with torch.device("meta"):
            rig, rows = Rig(shape, torch.device("meta")), torch.empty(num_decode or 512)
            x, ids = rows.new_empty(len(rows), shape.hidden_size), rows.new_empty(len(rows), 8)
            batch = Batch(
                rows, rows, rows, 16, rows[:1], prefills=() if num_decode else (range(512),)
            )
            kernels.experts_add(x, Routing(x, ids, ids), rig.experts, batch, 1.0)
        used = {tile_name(*key) for key in kernels.launch.chosen}
        return {name for name in used if name.split()[0].endswith(("_gate_up", "_down"))}

    small, large = names(SHAPES["Qwen3-30B-A3B"]), names(SHAPES["Qwen3-235B-A22B"])
    assert len(small) == len(large) == 2 and not small & large


@pytest.mark.parametrize(("num_experts", "expected"), [(128, 2**19), (64, 2**20 - 16)])
def test_a_programs_prefetch_stays_under_the_instructions_limit(
    num_experts, expected, triton_kernels
):
    sizes = []

    def record(kernel, grid, *args, **options):
        sizes.append(args[kernel.arg_names.index("ahead_bytes")])

    launch = replace(with_card(triton_kernels, num_sms=132).launch, run=record)
    with torch.device("meta"):
        x, router, experts = (torch.empty(n, 2048).bfloat16() for n in (32, num_experts, 2**16))
        linear.project(
            launch, x, Weight(router), torch.empty(32, num_experts), upcoming=Weight(experts)
        )
    assert sizes == [expected]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_tune_says_that_it_needs_a_gpu():
    result = CliRunner().invoke(app, ["tune", str(CONFIGS / "Qwen3-30B-A3B")])
    assert "No CUDA GPU was found" in str(result.exception)
