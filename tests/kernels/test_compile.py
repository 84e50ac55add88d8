"""Every kernel compiles for Ampere, Ada, Hopper and Blackwell, with no GPU.

--every-variant covers each tile of each real shape in each format, and takes about an hour.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import warpdecode.kernels
from tests.kernels.compile_offline import CARDS
from warpdecode.check.models import SHAPES, SHARDS
from warpdecode.weights.formats import FORMATS

ARCHITECTURES = [90, 100, 103]
OLDER_ARCHITECTURES = [80, 89]
HYBRID_CASES = ["bf16:mixers", "nvfp4:experts", "fp8:draft"]  # NVFP4 has a BF16 shared expert.
# The instruction that each format's quantised activations must reach, on Hopper and on Blackwell.
SCALED_MMAS = {
    "fp8": (r"wgmma.*\.e4m3\.e4m3", r"tcgen05.*::f8f6f4$"),
    "fp8-channel": (r"wgmma.*\.e4m3\.e4m3", r"tcgen05.*::f8f6f4$"),
    "mxfp8": (None, r"tcgen05.*::mxf8f6f4\.block_scale"),
    "mxfp4": (None, r"tcgen05.*::mxf4\.block_scale"),
    "nvfp4": (None, r"tcgen05.*::mxf4nvf4\.block_scale"),
}
# Qwen's checkpoints come in the first three formats. The others share their kernels.
EXTENTS = {f: "few" if f in ("bf16", "fp8", "nvfp4") else "first" for f in FORMATS}
# One process for each list. sm_103 starts from the PTX that sm_100 has left in its process.
USUAL_CASES = [
    [
        *(f"90:30B:{format}:{extent}" for format, extent in EXTENTS.items()),
        "80:30B:bf16:once",
        *(f"89:30B:{format}:once" for format in reversed(FORMATS)),
        "90:30B:bf16:mixers",
        "90:3.6:fp8:mixers",
        "90:3.6:fp8:lone",
        "90:30B:fp8:scaled",
        *(f"90:3.6:{case}" for case in HYBRID_CASES),
        *(f"{arch}:3.6:bf16:once" for arch in OLDER_ARCHITECTURES),
        "90:Qwen4:bf16:streams",
        *(f"{arch}:Qwen4:bf16:once" for arch in OLDER_ARCHITECTURES),
    ],
    [
        *(f"100:30B:{format}:{extent}" for format, extent in EXTENTS.items()),
        *(f"103:30B:{format}:few" for format in ("bf16", "nvfp4")),
        "100:3.6:fp8:mixers",
        *(f"100:30B:{format}:scaled" for format in ("fp8", "mxfp8", "mxfp4", "nvfp4")),
        "103:30B:nvfp4:scaled",
        *(f"{arch}:3.6:{case}" for arch in (100, 103) for case in HYBRID_CASES),
        *(f"{arch}:Qwen4:bf16:streams" for arch in (100, 103)),
    ],
]
EVERY_CASE = [
    [f"{arch}:{shape}:{format}:all" for shape in SHAPES for format in formats]
    + [f"{arch}:{shard}:fp8:few" for shard in SHARDS if arch == 100]
    + [
        f"{arch}:{shape}:{format}:scaled-all"
        for shape in SHAPES | SHARDS
        for format, mmas in SCALED_MMAS.items()
        if arch in ARCHITECTURES and mmas[arch > 90]
    ]
    for arch, formats in (dict.fromkeys(CARDS, FORMATS) | {80: ["bf16"]}).items()
]
# The compiler allocates a lot, so malloc keeps what is freed, and takes huge pages.
MALLOC = [
    *("tcache_count=4000", "hugetlb=1", f"top_pad={2**24}"),
    *(f"mmap_threshold={2**25}", f"trim_threshold={2**28}"),
]
SOURCE = "".join(p.read_text() for p in Path(warpdecode.kernels.__file__).parent.rglob("*.py"))
KERNELS = set(re.findall(r"def (_\w+_kernel)\(", SOURCE))
SCALED = {"_scaled_matmul_kernel", "_grouped_gate_up_kernel", "_grouped_down_kernel"}


@pytest.fixture(scope="module")
def variants(request):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # The same code, a little sooner.
    environment["GLIBC_TUNABLES"] = ":".join(f"glibc.malloc.{setting}" for setting in MALLOC)

    def compile_cases(cases):
        command = [sys.executable, "-m", "tests.kernels.compile_offline", *cases]
        root = Path(__file__).parents[2]
        return json.loads(subprocess.check_output(command, env=environment, cwd=root))

    jobs = EVERY_CASE if request.config.getoption("--every-variant") else USUAL_CASES
    with ThreadPoolExecutor() as pool:
        results = pool.map(compile_cases, jobs)
        return {int(arch): found for result in results for arch, found in result.items()}


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_kernel_compiles_without_spills_or_atomics(variants, arch):
    assert {v["name"] for v in variants[arch]} == KERNELS
    assert not [v for v in variants[arch] if v["spilled_bytes"] or v["atomics"]]
    assert not [v for v in variants[arch] if v["shared_bytes"] > CARDS[arch][1]]
    assert not [v for v in variants[arch] if (v["tensor_memory_columns"] or 0) > 512]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_quantised_activations_reach_their_own_tensor_cores_through_tma(variants, arch):
    found = [v for v in variants[arch] if v["name"] in SCALED and v["num_packed"] > 1]
    assert found
    for format in {variant["format"] for variant in found}:
        assert {variant["name"] for variant in found if variant["format"] == format} == SCALED
    for variant in found:
        wanted = SCALED_MMAS[variant["format"]][arch > 90]
        assert variant["mmas"] and all(re.match(wanted, mma) for mma in variant["mmas"]), variant
        assert variant["has_tma"]
        if variant["options"]["num_warps"] == 4:  # Then two programs must fit on an SM.
            assert variant["shared_bytes"] + 1024 <= (CARDS[arch][1] + 1024) // 2
            assert variant["tensor_memory_columns"] <= 256


@pytest.mark.parametrize("arch", OLDER_ARCHITECTURES)
def test_older_cards_compile_and_fit_all_but_the_kernels_of_newer_ones(variants, arch):
    cudnn = {"_copy_out_kernel", "_fold_kernel"}
    quantized = {"_quantize_kernel", "_scaled_matmul_kernel"}
    assert {v["name"] for v in variants[arch]} == KERNELS - cudnn - quantized
    assert not [v for v in variants[arch] if v["shared_bytes"] > CARDS[arch][1] or v["atomics"]]


def test_no_dot_on_decoded_weights_outlives_its_iteration_on_hopper(variants):
    assert not [v for v in variants[90] if v["unfinished_dots"]]


def test_whole_rows_and_their_scales_never_pass_through_shared_memory(variants):
    """Only the sums of the warps do. In another order of threads, FP8 decode is a tenth slower."""
    names = ("_matvec_kernel", "_per_token_gate_up_kernel", "_per_token_down_kernel")
    for arch in ARCHITECTURES:
        for variant in (v for v in variants[arch] if v["name"] in names):
            mma_sums = 4 * 16 * 8 * variant["options"].get("W", 0)
            assert variant["shared_bytes"] <= (mma_sums or 512)
