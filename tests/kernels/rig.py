"""A random model's weights by name, and each of its ops as a function of the implementation."""

from dataclasses import replace

from warpdecode.check.compare import Cases
from warpdecode.check.inputs import RandomInputs
from warpdecode.check.models import SHAPES, random_model
from warpdecode.check.steps import Steps
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.model.config import DeltaNetConfig
from warpdecode.weights.formats import PLAIN


def shape_of(hidden_size, num_heads, num_kv_heads, head_dim, **sizes):
    heads = {"num_heads": num_heads, "num_kv_heads": num_kv_heads, "head_dim": head_dim}
    usual = SHAPES["Qwen3-30B-A3B"]
    return replace(usual, hidden_size=hidden_size, rotary_dim=head_dim, **heads, **sizes)


def hybrid(shape, *deltanet, **changes):
    """`deltanet` is the key heads, the value heads and their size."""
    return replace(shape, deltanet=DeltaNetConfig(frozenset({1}), *deltanet), **changes)


class Rig(RandomInputs):
    def __init__(self, shape, device, format=PLAIN, fp8_cache=None):
        model = random_model(shape, format, ReferenceKernels(), device)
        self.model = model if fp8_cache is None else replace(model, fp8_cache=fp8_cache)
        super().__init__(shape, device, self.model.fp8_cache)
        first, second, *_ = model.weights.layers
        [self.qkv], self.output, self.norm = first.mixer.inputs, first.mixer.output, first.ffn.norm
        self.router, self.experts = first.ffn.router, first.ffn.experts
        self.mixed, self.deltanet = second.ffn.experts, second.mixer

    def cases(self, step):
        """One for each op, named without its format."""
        cases = Cases(self.model).at(Steps.alike(step))
        return {case.op.partition(" in ")[0]: case for case in cases}

    def ops(self, step):
        return {op: case.run for op, case in self.cases(step).items()}

    def compare(self, kernels, step, num_runs=3):
        cases = self.cases(step).items()
        return [replace(case, op=op).judge(kernels, num_runs) for op, case in cases]
