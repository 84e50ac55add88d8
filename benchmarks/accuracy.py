"""One expert layer's relative error in each format, on a GPU, with the routing given.

python -m benchmarks.accuracy

"Usual" is an emulation, in PyTorch, of engines that also quantise both GEMMs' inputs.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from warpdecode.engine.startup.device import choose_device, describe, gpu_kernels
from warpdecode.kernels.ops import Batch, Experts, Routing
from warpdecode.weights.formats import FORMATS, PLAIN, Format, Weight
from warpdecode.weights.quantize import quantize_into

H, I, E, K = 2048, 768, 128, 8  # Qwen3-30B-A3B's.
FORMS = {"per token": (4, 4), "per expert": (64, 64), "prefill": (256, 0)}  # Rows, and decoding.


def packed(values: Tensor, format: Format, matrix_rows: int | None = None) -> Weight:
    weight = Weight.empty(format, len(values), values.shape[1], torch.bfloat16, values.device)
    quantize_into(weight, values, matrix_rows)
    return weight


def as_activations(format: Format) -> Callable[[Tensor], Tensor]:
    """Round to the weights' own format, with each token scaled on its own."""
    per_token = format.splitting_at([1])
    return lambda x: packed(x.bfloat16(), per_token, 1).dequantize(torch.float64)


def in_float64(
    routing: Routing, experts: Experts, rounded: Callable[[Tensor], Tensor] = Tensor.double
) -> Tensor:
    out, hidden = torch.zeros_like(routing.hidden, dtype=torch.float64), rounded(routing.hidden)
    for expert in routing.ids.unique().tolist():
        rows, ranks = torch.where(routing.ids == expert)
        gate_up = experts.gate_up.rows(expert * 2 * I, 2 * I).dequantize(torch.float64)
        down = experts.down.rows(expert * H, H).dequantize(torch.float64)
        gate, up = F.linear(hidden[rows], gate_up).chunk(2, dim=1)
        out[rows] += F.linear(rounded(F.silu(gate) * up), down) * routing.gates[rows, ranks, None]
    return out


def error(actual: Tensor, expected: Tensor) -> float:
    expected = expected[: len(actual)]
    return float((actual - expected).norm() / expected.norm())


def main() -> None:
    device = choose_device("cuda")
    kernels = gpu_kernels(device)
    torch.manual_seed(0)
    with device:
        gate_up, down = (
            0.02 * torch.randn(n, dtype=torch.bfloat16) for n in ((E * 2 * I, H), (E * H, I))
        )
        gates, ids = torch.randn(256, E).topk(K)
        routing = Routing(torch.randn(256, H).bfloat16(), ids.int(), gates.softmax(-1))
    original = in_float64(routing, Experts(Weight(gate_up), Weight(down)))
    print(
        f"{describe(device)}. Against FP64 on the dequantised weights, then on the original ones:"
    )
    print(f"{'':12}", *(f"{name:>12}" for name in (*FORMS, "ours", "usual", "ratio")))
    for format in FORMATS.values():
        experts = Experts(packed(gate_up, format, I), packed(down, format, H))
        exact, outputs = in_float64(routing, experts), []
        for num_rows, num_decode in FORMS.values():
            outputs.append(x := torch.zeros(num_rows, H, device=device))
            live = routing.ids.new_tensor([num_rows])
            prefills = () if num_decode else (range(num_rows),)
            batch = Batch(ids, ids, ids, 1, live, prefills=prefills)  # Only the counts are read.
            kernels.experts_add(x, routing.rows(slice(num_rows)), experts, batch, 1.0)
        cells = [f"{error(x, exact):12.2e}" for x in outputs]
        if format is not PLAIN:
            usual = in_float64(routing.rows(slice(64)), experts, as_activations(format))
            ours, theirs = error(outputs[1], original), error(usual, original)
            cells += [f"{ours:12.2e}", f"{theirs:12.2e}", f"{theirs / ours:12.2f}"]
        print(f"{format.name:12}", *cells)


if __name__ == "__main__":
    main()
