"""Compiles, with no GPU, the kernel variants that the real shapes launch, and prints JSON.

Usage, without TRITON_INTERPRET: python -m tests.kernels.compile_offline ARCH SHAPE:FORMAT[:few]...
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from warpdecode.kernels.check.compare import SHAPES, STEPS, Rig
from warpdecode.kernels.check.inputs import Step
from warpdecode.kernels.gemm import dequant
from warpdecode.kernels.ops import Batch, Cache, Rope
from warpdecode.kernels.runtime.card import make_card
from warpdecode.kernels.runtime.launch import Launcher
from warpdecode.kernels.sampling.reference import SampleRows, SamplerState
from warpdecode.kernels.triton_ops import TritonKernels
from warpdecode.weights.formats import E4M3, FORMATS, PLAIN

# SMs, and bytes of shared memory for one program.
CARDS = {89: (128, 99 << 10), 90: (132, 227 << 10), 100: (148, 227 << 10), 103: (148, 227 << 10)}
# Each kernel once.
FEW_STEPS = [
    Step((0,)),
    Step((0,) * 32, ((9000, 8000), (0, 600))),
    Step((0,) * 100),
    Step((0,), ((0, 600),)),  # Too short for the TMA expert kernels.
]


def launch_everything(kernels, rig, step):
    shape, T = rig.shape, sum(length for _, length in step.runs)
    rows = torch.empty(T, dtype=torch.int32)
    batch = Batch(
        rows,
        rows,
        rows.new_empty(2, 9),
        16,
        rows[:1],
        step.num_decode,
        bool(step.num_drafts),
        step.prefills,
    )
    x, rotary = torch.empty(T, shape.hidden_size), torch.empty(1, shape.head_dim)
    dtype = torch.bfloat16 if rig.format is PLAIN else E4M3
    cache = Cache(torch.empty(2 * shape.num_kv_heads, 16, shape.head_dim, dtype=dtype))
    qkv = kernels.norm_project(x, rig.norm, rig.qkv, torch.bfloat16, 1.0, rig.output)
    attended = kernels.attend(qkv, Rope(rotary, rig.qk_norms), cache, batch, 1.0)
    kernels.project_add(x, attended, rig.output, 1.0, rig.qkv)
    routing = kernels.route(x, rig.norm, rig.router, batch, rig.experts.gate_up)
    kernels.experts_add(x, routing, rig.experts, batch, 1.0)
    logits = kernels.norm_project(x[:256], rig.norm, rig.head, torch.float32)
    kernels.sample(
        logits, SampleRows(*[rows] * 4), SamplerState.empty(1, shape.vocab_size, x.device)
    )


def describe(binary, options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "name": binary.name,
        "options": options,
        "registers": registers,
        "spilled_bytes": stack,
        "shared_bytes": binary.metadata.shared,
        # A dot whose operand is in registers, and a wait that leaves dots running.
        "unfinished_dots": bool(
            re.search(r"wgmma\.mma_async[^;]*\}, \{", binary.asm["ptx"])
            and re.search(r"wgmma\.wait_group\.sync\.aligned [2-9]", binary.asm["ptx"])
        ),
        "atomics": bool(re.search(r"\b(atom|red)\.", binary.asm["ptx"])),
    }


def main(arch, cases):
    driver = mock.Mock(**{"get_current_target.return_value": GPUTarget("cuda", arch, 32)})
    triton.runtime.driver.set_active(driver)
    compiled = {}

    def compile_only(kernel, grid, *args, **options):
        binary = kernel.warmup(*args, grid=grid, **options)
        compiled[binary.hash] = (binary, options)

    card = make_card(f"sm_{arch}", divmod(arch, 10), *CARDS[arch])
    kernels = TritonKernels(Launcher(card, run=compile_only))
    # cuBLAS has no meta twin.
    with torch.device("meta"), mock.patch.object(torch, "addmm", lambda *args, **named: None):
        for name, format, *few in (case.split(":") for case in cases):
            shape = next(shape for shape in SHAPES if name in shape.name)
            rig = Rig(shape, torch.device("meta"), FORMATS[format])
            for step in FEW_STEPS if few else STEPS:
                launch_everything(kernels, rig, step)
    decode = dequant._decode_kernel
    with mock.patch.object(dequant, "_decode_kernel", {(1,): partial(compile_only, decode, (1,))}):
        dequant.decode_every_byte(torch.device("cpu"), card.has_native_fp4)
    print(json.dumps([describe(*variant) for variant in compiled.values()]))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
