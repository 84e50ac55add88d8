"""Every kernel compiles for Hopper and Blackwell, with no GPU.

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
from warpdecode.kernels.check.compare import SHAPES
from warpdecode.weights.formats import FORMATS

ARCHITECTURES = [90, 100, 103]
EVERY_CASE = [f"{shape.name}:{format}" for shape in SHAPES for format in FORMATS]
EACH_FORMAT = [f"30B:{format}:few" for format in FORMATS]
USUAL_CASES = {
    90: EACH_FORMAT,
    100: ["30B:bf16", "480B:bf16:few", *EACH_FORMAT],
    103: ["30B:bf16:few", "30B:nvfp4:few"],
}


@pytest.fixture(scope="module")
def variants(request):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}

    def compile_for(arch):
        cases = EVERY_CASE if request.config.getoption("--every-variant") else USUAL_CASES[arch]
        command = [sys.executable, "-m", "tests.kernels.compile_offline", str(arch), *cases]
        root = Path(__file__).parents[2]
        return json.loads(subprocess.check_output(command, env=environment, cwd=root))

    with ThreadPoolExecutor() as pool:
        return dict(zip(ARCHITECTURES, pool.map(compile_for, ARCHITECTURES), strict=True))


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_kernel_compiles_without_spills_or_atomics(variants, arch):
    source = "".join(p.read_text() for p in Path(warpdecode.kernels.__file__).parent.rglob("*.py"))
    kernels = set(re.findall(r"def (_\w+_kernel)\(", source))
    assert {v["name"] for v in variants[arch]} == kernels
    assert not [v for v in variants[arch] if v["spilled_bytes"] or v["atomics"]]
    assert not [v for v in variants[arch] if v["shared_bytes"] > CARDS[arch][1]]


def test_no_dot_on_decoded_weights_outlives_its_iteration_on_hopper(variants):
    assert not [v for v in variants[90] if v["unfinished_dots"]]


def test_whole_rows_and_their_scales_never_pass_through_shared_memory(variants):
    """Only the sums of the warps do. In another order of threads, FP8 decode is a tenth slower."""
    names = ("_matvec_kernel", "_per_token_gate_up_kernel", "_per_token_down_kernel")
    for arch in ARCHITECTURES:
        assert max(v["shared_bytes"] for v in variants[arch] if v["name"] in names) <= 512
