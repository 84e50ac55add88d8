"""Compiles, with no GPU, the kernel variants that the real shapes launch, and prints JSON.

Usage, without TRITON_INTERPRET: python -m tests.kernels.compile_offline ARCH:SHAPE:FORMAT:EXTENT...

An extent of `all` takes every step, `few` enough steps to reach each kernel, and `once` only the
first variant of each kernel in those. `first` is like `once`, but starts anew for each format.
`mixers` and `experts` take only the kernels of those, whose code differs in a hybrid shape, `lone`
those of one token's projections and experts, and `draft` only what its draft head launches after
every step. `streams` takes the kernels that Qwen4 adds.
`scaled` takes the first variant of each kernel for quantised activations, and `scaled-all` all.
"""

import gc
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.cache import FileCacheManager

from tests.kernels.rig import Rig
from warpdecode.check.models import SHAPES, SHARDS, dry_run
from warpdecode.check.steps import STEPS, Step
from warpdecode.kernels.gemm import dequant
from warpdecode.kernels.ops import Cache, Rope, State
from warpdecode.kernels.runtime.card import make_card
from warpdecode.kernels.runtime.launch import Launcher
from warpdecode.kernels.sampling.reference import SampleRows, SamplerState
from warpdecode.kernels.triton_ops import TritonKernels
from warpdecode.model.draft import DraftModel
from warpdecode.weights.formats import FORMATS, Weight

# SMs, and bytes of shared memory for one program.
CARDS = {
    80: (108, 163 << 10),
    89: (128, 99 << 10),
    90: (132, 227 << 10),
    100: (148, 227 << 10),
    103: (148, 227 << 10),
}
# These dequantise on CUDA cores and on tensor cores, so `once` takes them in each format.
IN_EACH_FORMAT = ("_per_token_down_kernel", "_per_expert_down_kernel")
FEW_STEPS = [
    Step((0,)),
    Step((0,) * 32),
    Step((), ((9000, 7000), (0, 600))),
    Step((0,) * 100),
    Step((), ((0, 600),)),  # Too short for TMA in the experts, except in FP8.
]
STEPS_BY_EXTENT = {
    "all": STEPS,
    "mixers": [
        *(Step((0,) * count) for count in (1, 8)),
        Step((), ((9000, 2000),)),
        *(Step((0,), num_drafts=n) for n in (3, 7)),
    ],
    "experts": [Step((0,) * count) for count in (1, 8, 32)],
    "lone": [Step((0,))],
    "streams": [Step((0,)), Step.prompt(8192)],
    "draft": [*(Step((0,) * count) for count in (1, 4, 32)), Step.prompt(600)],
    "scaled": [Step.prompt(8192)],
    "scaled-all": [Step.prompt(512 << n) for n in range(5)],
}
KERNELS_BY_EXTENT = {
    "mixers": "attend|merge|rope|fold|deltanet",
    "experts": "top_k|_per_",
    "lone": "_per_|matvec",
    "streams": "mix|index|score|choose|attend|look_up|_gate_kernel|recall",
    **dict.fromkeys(["scaled", "scaled-all"], "scaled|quantize|grouped"),
}


def launch_everything(kernels, rig, step):
    shape, T = rig.config, step.num_rows
    batch = step.blank_batch(rig.device)
    x, rows = torch.empty(T, shape.hidden_size), batch.slots
    cache, rope = (
        Cache(rig.model.new_cache(16)[0]),
        Rope(rig.model.rotary, rig.qk_norms, rig.is_hybrid),
    )
    qkv = kernels.norm_project(x, rig.norm, rig.qkv, torch.bfloat16, 1.0, rig.output)
    attended = kernels.attend(qkv, rope, cache, batch, 1.0)
    kernels.project_add(x, attended, rig.output, 1.0, rig.qkv)
    routing = kernels.route(x, rig.norm, rig.router, batch, rig.experts.gate_up)
    kernels.experts_add(x, routing, rig.mixed, batch, 1.0)
    if shape.deltanet:
        launch_deltanet(kernels, rig, x, batch)
    if shape.has_draft_head:
        launch_draft_head(kernels, rig, step)
    # A shard's head is BF16, as published, but other checkpoints pack it.
    own = rig.model.weights.head
    for head in (own, Weight.empty(rig.qkv.format, *own.shape, torch.bfloat16, x.device)):
        logits = kernels.norm_project(x[:256], rig.norm, head, torch.float32)
    kernels.sample(
        logits, SampleRows(*[rows] * 4), SamplerState.empty(1, shape.vocab_size, x.device)
    )


def launch_qwen4(kernels, rig, step):
    dry_run(replace(rig.model, kernels=kernels), [step], [Step.prompt(min(step.num_rows, 256))])


def launch_quantized(kernels, rig, step):
    model = replace(rig.model, kernels=kernels, quantized=frozenset({rig.qkv.format.name}))
    x, batch = torch.empty(step.num_rows, model.width), step.blank_batch(rig.device)
    for index, layer in enumerate(model.weights.layers[:2]):
        mixed = torch.empty(len(x), layer.mixer.output.shape[1], dtype=torch.bfloat16)
        model.finish_layer(index, x, mixed, batch)
        model.start_layer(index, x, batch)


def launch_draft_head(kernels, rig, step):
    model, batch = replace(rig.model, kernels=kernels), step.blank_batch(rig.device)
    x = torch.empty(step.num_rows, rig.config.hidden_size)
    DraftModel(model).remember(x, batch.slots, batch, model.new_cache(16))


def launch_deltanet(kernels, rig, x, batch):
    """On pages as the 35B model has them, whose pieces are half as long in FP8."""
    mixer = rig.deltanet
    pool = torch.empty(44, 2, 8 if rig.fp8_cache else 16, mixer.rule.sizes[2])
    batch = replace(batch, state_table=batch.slots.new_empty(2, 187))
    qkvz, ba = replace(rig.model, kernels=kernels).start_layer(1, x)
    update = partial(kernels.deltanet, qkvz, ba, mixer.rule, State(pool, 0))
    kernels.project_add(x, update(batch), mixer.output, 1.0, rig.qkv)
    if batch.has_drafts:
        update(replace(batch, accepted=batch.slots))


def describe(binary, cubin, options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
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
        "tensor_memory_columns": binary.metadata.tmem_size,
        "mmas": sorted(set(re.findall(r"(?:wgmma\.mma_async|tcgen05\.mma)\S*", binary.asm["ptx"]))),
        "has_tma": "cp.async.bulk.tensor" in binary.asm["ptx"],
        # A dot whose operand is in registers, and a wait that leaves dots running.
        "unfinished_dots": bool(
            re.search(r"wgmma\.mma_async[^;]*\}, \{", binary.asm["ptx"])
            and re.search(r"wgmma\.wait_group\.sync\.aligned [2-9]", binary.asm["ptx"])
        ),
        "atomics": bool(re.search(r"\b(atom|red)\.", binary.asm["ptx"])),
    }


@cache
def driver_for(arch):
    """Triton keeps compiled kernels by device, and each mock has a device of its own."""
    return mock.Mock(**{"get_current_target.return_value": GPUTarget("cuda", arch, 32)})


def compile_for(arch, kernel, grid, args, options):
    triton.runtime.driver.set_active(driver_for(arch))
    return kernel.warmup(*args, grid=grid, **options)


def assembled_for_103(binary):
    """Triton's PTX for sm_103 is that for sm_100, unless it reduces floats with `redux`."""
    ptx = binary.asm["ptx"].replace(".target sm_100a", ".target sm_103a")
    assert ".target sm_103a" in ptx
    return make_backend(GPUTarget("cuda", 103, 32)).make_cubin(ptx, {}, binary.metadata, 103)


def add_variant(variants, arch, format, extent, kernel, grid, *args, **options):
    name, options = kernel.fn.__name__, options | {"launch_pdl": False}  # It changes no code.
    is_mma = bool(options.get("W") or options.get("BY_WARP"))
    once = (name, extent, format if name in IN_EACH_FORMAT or extent != "once" else None, is_mma)
    takes_one = extent in ("once", "first", "scaled")
    if takes_one and once in variants:
        return
    if not re.search(KERNELS_BY_EXTENT.get(extent, ""), name):
        return
    first = 100 if arch == 103 and not extent.endswith("all") else arch
    binary = compile_for(first, kernel, grid, args, options)
    if arch == 103 and re.search(r"redux\.\S+\.f32", binary.asm["ptx"]):
        binary = compile_for(arch, kernel, grid, args, options)
    if (key := once if takes_one else binary.hash) not in variants:
        is_own = binary.metadata.target.arch == arch
        cubin = binary.asm["cubin"] if is_own else assembled_for_103(binary)
        operands = {"format": format, "num_packed": sum(type(a) is dequant.Packed for a in args)}
        variants[key] = describe(binary, cubin, options) | operands


def compile_case(variants, arch, name, format, extent):
    add = partial(add_variant, variants, arch, format, extent)
    card = make_card(f"sm_{arch}", divmod(arch, 10), *CARDS[arch])
    kernels = TritonKernels(Launcher(card, run=add))
    shape = next(shape for whole, shape in (SHAPES | SHARDS).items() if name in whole)
    # cuBLAS has no meta twin.
    cublas = dict.fromkeys(["addmm", "_scaled_mm"], lambda x, *_, **__: torch.empty(len(x), 0))
    with torch.device("meta"), mock.patch.multiple(torch, **cublas):
        is_scaled = extent.startswith("scaled")
        rig = Rig(shape, torch.device("meta"), FORMATS[format])
        launch = launch_draft_head if extent == "draft" else launch_everything
        launch = launch_qwen4 if shape.streams else launch
        for step in STEPS_BY_EXTENT.get(extent, FEW_STEPS):
            (launch_quantized if is_scaled else launch)(kernels, rig, step)
    decode = {(1,): partial(add, dequant._decode_kernel, (1,))}
    with mock.patch.object(dequant, "_decode_kernel", decode):
        dequant.decode_every_byte(torch.device("cpu"), card.has_native_fp4)


class CacheWithoutIR(FileCacheManager):
    """Printing each stage's IR takes time, and nothing reads those before the PTX."""

    def put(self, data, filename, binary=True):
        is_read = not filename.endswith((".source", ".ttir", ".ttgir", ".llir"))
        return super().put(data if is_read else "", filename, binary)


def main(cases):
    triton.knobs.cache.manager_class = CacheWithoutIR
    gc.freeze()  # Or the compiler's garbage would have Python walk all of torch, again and again.
    gc.set_threshold(20_000)
    by_arch = {}
    for arch, *case in (case.split(":") for case in cases):
        compile_case(by_arch.setdefault(arch, {}), int(arch), *case)
    print(json.dumps({arch: list(variants.values()) for arch, variants in by_arch.items()}))


if __name__ == "__main__":
    main(sys.argv[1:])
