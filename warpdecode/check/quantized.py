"""Compares the ops that quantise their inputs with their twins, on random weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from warpdecode.check.compare import Case, Cases, Result
from warpdecode.check.steps import Step
from warpdecode.kernels.ops import Experts, Kernels
from warpdecode.model.transformer import SHORT_PREFILL, DeltaNet, Layer, Transformer
from warpdecode.weights.formats import Weight

# By a code's bits. A value near a tie may round the other way than the twin's, and so differ by up
# to an eighth or a half. In the experts, that moves further values across ties.
TOLERANCES = {8: 4e-2, 4: 0.15}


def operands(model: Transformer) -> Iterator[tuple[str, Layer, list[Weight]]]:
    """Each op that may quantise its inputs, with its layer and its weights."""
    for layer in model.weights.layers:
        yield from (("inputs", layer, [weight]) for weight in layer.mixer.inputs)
        yield "output", layer, [layer.mixer.output]
        yield "experts", layer, [layer.ffn.experts.gate_up, layer.ffn.experts.down]


def compare_quantized(model: Transformer, steps: Sequence[Step]) -> Iterator[Result]:
    """Ops whose weights are stored alike launch the same variants, so one stands for them all."""
    steps = [step for step in steps if step.prefill and step.num_rows > SHORT_PREFILL]
    forms = {(op[0], *((w.shape, w.format) for w in op[2])): op for op in operands(model)}
    for op, layer, weights in forms.values():
        if steps and all(weight.format in model.quantized for weight in weights):
            tolerance = max(TOLERANCES[weight.format.bits] for weight in weights)
            for case in QuantizedCases(model).of(op, layer, weights, steps):
                yield replace(case.judge(model.kernels, 3), tolerance=tolerance)


class QuantizedCases(Cases):
    def of(self, op: str, layer: Layer, like: list[Weight], steps: list[Step]) -> Iterator[Case]:
        inputs, (count, H) = self._inputs, self._x.shape
        weight, *down = (inputs.random_weight(own.format, *own.shape) for own in like)
        norm, fixed = inputs.random_norm(H), inputs.routing(count)
        hidden = inputs.random(count, weight.shape[1])

        def run(tokens: Tensor, step: Step, kernels: Kernels) -> Tensor:
            x, batch = self._x[tokens], step.blank_batch(self._device)
            if op == "inputs":
                normed = (
                    torch.empty_like(x).bfloat16() if isinstance(layer.mixer, DeltaNet) else None
                )
                out = kernels.norm_project(x, norm, weight, torch.bfloat16, 0.7, None, normed, True)
                return out if normed is None else torch.cat([out, normed], dim=1)
            if op == "output":
                kernels.project_add(x, hidden[tokens], weight, 0.7, None, True)
            else:  # A near-tie may change the choice of experts, so only the router's input counts.
                routing = kernels.route(x, norm, layer.ffn.router, batch, weight, True)
                routing = replace(routing, ids=fixed.ids[tokens], gates=fixed.gates[tokens])
                kernels.experts_add(
                    x, routing, Experts(weight, down[0], layer.ffn.experts.shared), batch, 0.7, True
                )
                x.add_(routing.hidden, alpha=0.05)
            return x.sub_(self._x[tokens])

        return self._by_token(f"quantised {op}", run, steps)
