"""Times one DeltaNet layer's prefill at the Qwen3.6-35B-A3B shape, beside `fla-core` if installed.

python -m benchmarks.deltanet

Ours includes the convolution and the gated norm. fla's is its chunked rule and L2 norms alone.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F

from warpdecode.engine.plan import PAGE_SIZE
from warpdecode.engine.startup.device import (
    choose_device,
    describe,
    gpu_kernels,
    graph_microseconds,
)
from warpdecode.kernels import Kernels
from warpdecode.kernels.ops import CONV_WIDTH, Batch, DeltaRule, Norm, State

KEYS, HEADS, D = 16, 32, 128
ROWS = (1024, 8192)


def ours(kernels: Kernels, num_rows: int) -> Callable[[], object]:
    conv = torch.randn((2 * KEYS + HEADS) * D, CONV_WIDTH).bfloat16()
    rule = DeltaRule(conv, -6 * torch.rand(HEADS), torch.zeros(HEADS), Norm(torch.ones(D), 1e-6))
    state = State(torch.zeros(40, 8, 16, D), first_row=0)
    rows = torch.arange(num_rows, dtype=torch.int32)
    places = rows + 1, 0 * rows, rows[None], PAGE_SIZE, rows[-1:] + 1
    batch = Batch(*places, prefills=(range(1, num_rows + 1),), state_table=rows[None, :8])
    qkvz = torch.randn(num_rows, 2 * (KEYS + HEADS) * D).bfloat16()
    return partial(kernels.deltanet, qkvz, torch.randn(num_rows, 2 * HEADS), rule, state, batch)


def fla(num_rows: int) -> Callable[[], object]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v = (torch.randn(1, num_rows, n, D).bfloat16() for n in (KEYS, KEYS, HEADS))
    g, beta = -F.softplus(torch.randn(1, num_rows, HEADS)) / 20, torch.rand(1, num_rows, HEADS)
    settings = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    start = torch.zeros(1, HEADS, D, D)
    return partial(chunk_gated_delta_rule, q, k, v, g, beta, initial_state=start, **settings)


def main() -> None:
    device = choose_device("cuda")
    contenders = {"warpdecode": partial(ours, gpu_kernels(device))}
    if find_spec("fla"):
        contenders["fla"] = partial(fla)
    print(f"{describe(device)}, µs for {' and '.join(map(str, ROWS))} rows:")
    for name, make in contenders.items():
        with device:
            runs = [make(num_rows) for num_rows in ROWS]
        times = [
            graph_microseconds(run, repeats=4) for run in reversed(runs)
        ]  # fla tunes on the first.
        print(f"| {name} | {' | '.join(f'{time:.0f}' for time in reversed(times))} |", flush=True)


if __name__ == "__main__":
    main()
