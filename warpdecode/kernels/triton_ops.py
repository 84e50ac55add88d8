"""The Triton implementation of the ops. Activations are BF16, and all tensors contiguous."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import triton
from torch import Tensor
from triton.errors import TritonError

from warpdecode.kernels.attention import paged
from warpdecode.kernels.attention.rope import rope_and_cache
from warpdecode.kernels.deltanet import chunked, step
from warpdecode.kernels.deltanet.layer import Layer
from warpdecode.kernels.gemm import linear, scaled
from warpdecode.kernels.gemm.dequant import decode_every_byte
from warpdecode.kernels.gemm.partials import sum_partials
from warpdecode.kernels.gemm.quantize import quantize_inputs
from warpdecode.kernels.join import join_rows
from warpdecode.kernels.moe import grouped, top_k
from warpdecode.kernels.ops import Batch, DeltaRule, Experts, Norm, Router, Routing, State
from warpdecode.kernels.qwen4 import index, mix, ngrams
from warpdecode.kernels.runtime.card import read_card
from warpdecode.kernels.runtime.launch import Launcher
from warpdecode.kernels.runtime.tiles import Tile, bucket
from warpdecode.kernels.runtime.tuned import load_tuned, tuned_path
from warpdecode.kernels.sampling.kernels import sample
from warpdecode.kernels.warp_decode import per_expert, per_token
from warpdecode.kernels.warp_decode.tiles import lone_top_k, warp_form
from warpdecode.options import MoeKernel
from warpdecode.protocol import StartupError
from warpdecode.weights.formats import Weight

logger = logging.getLogger(__name__)
P = ParamSpec("P")
R = TypeVar("R")


def _op(function: Callable[Concatenate[Launcher, P], R]) -> Callable[Concatenate[Any, P], R]:
    """Make a method of a function that takes the launcher first."""
    return lambda self, /, *args, **options: function(self.launch, *args, **options)


@dataclass(frozen=True, slots=True)
class TritonKernels:
    launch: Launcher
    moe_kernel: MoeKernel = "warp"
    dtype = torch.bfloat16

    @classmethod
    def for_gpu(cls, device: torch.device, moe_kernel: MoeKernel = "warp") -> "TritonKernels":
        card = read_card(device)
        card = replace(card, has_native_fp4=card.has_native_fp4 and native_fp4_works(device))
        return cls(Launcher(card, load_tuned(tuned_path(card.name))), moe_kernel)

    def with_tiles(self, tuned: Mapping[str, Tile]) -> "TritonKernels":
        return replace(self, launch=replace(self.launch, tuned=tuned))

    @contextmanager
    def compiling(self) -> Iterator["TritonKernels"]:
        """Yield kernels that compile on every core instead of running, so their results are junk.

        A variant that fails is left to raise its error when it is launched.
        """
        variants = set()

        def submit(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
            variants.add(kernel.warmup(*args, grid=grid, **options))

        def build_launcher(variant: Any) -> None:
            """Only into the cache: launchers share a module, so loading threads mix them up."""
            with suppress(Exception):
                binary = variant.result() if isinstance(variant, triton.FutureKernel) else variant
                triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)

        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16), "compile") as pool:
            with triton.AsyncCompileMode(pool, ignore_errors=True):
                yield replace(self, launch=replace(self.launch, run=submit))
            list(pool.map(build_launcher, variants))

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except TritonError as error:
            raise StartupError(
                f"Triton cannot build the kernels for the {self.launch.card.name}. A card that is "
                "newer than its ptxas needs a newer Triton. "
                f"It reports: {' '.join(str(error).split())[:500]}"
            ) from None

    @property
    def name(self) -> str:
        return "Triton, warp decode" if self.moe_kernel == "warp" else "Triton, grouped experts"

    def norm_project(
        self,
        x: Tensor,
        norm: Norm | None,
        weight: Weight,
        dtype: torch.dtype,
        scale: float = 1.0,
        upcoming: Weight | None = None,
        normed: Tensor | None = None,
    ) -> Tensor:
        if weight.quantizes:
            inputs = quantize_inputs(self.launch, x, weight, norm, normed)
            return scaled.project(self.launch, inputs, weight, scale)[: len(x)].to(dtype)
        x, out = x if norm else x.bfloat16(), x.new_empty(len(x), weight.shape[0], dtype=dtype)
        linear.project(self.launch, x, weight, out, scale, norm, normed, upcoming=upcoming)
        return out

    def project_add(
        self, x: Tensor, hidden: Tensor, weight: Weight, scale: float, upcoming: Weight | None
    ) -> None:
        launch = self.launch
        if weight.quantizes:
            scaled.project(launch, quantize_inputs(launch, hidden, weight), weight, scale, x)
        else:
            linear.project(launch, hidden, weight, x, scale, add=True, upcoming=upcoming)

    def deltanet(
        self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, state: State, batch: Batch
    ) -> Tensor:
        layer = Layer.of(qkvz, ba, rule, state, batch)
        out = qkvz.new_empty(len(ba), *rule.sizes[1:])
        (chunked.prefill if batch.prefills else step.decode)(self.launch, layer, state, batch, out)
        return out.flatten(1)

    def route(
        self, x: Tensor, norm: Norm | None, router: Router, batch: Batch, upcoming: Weight | None
    ) -> Routing:
        launch, form = self.launch, None
        is_lone = len(x) == 1 and not batch.prefills and self.moe_kernel == "warp"
        if is_lone and upcoming:
            form = launch.tile(lone_top_k, *router.weight.shape, upcoming.format, launch.card).form
        return top_k.route(launch, x, norm, router, batch, upcoming, form == "per_token")

    def experts_add(
        self, x: Tensor, routing: Routing, experts: Experts, batch: Batch, scale: float
    ) -> None:
        launch, live, (E, _, I) = self.launch, batch.num_live, experts.sizes
        add = partial(sum_partials, launch, x, scale=scale, add=True, num_live=live)
        if batch.prefills or self.moe_kernel == "grouped":
            for layer in routing.by_format(experts):
                add(grouped.partials_of(launch, *layer, live))
            return
        form = launch.tile(warp_form, bucket(len(x)), I, experts.down.format, E).form
        if form == "per_token" or routing.choice:
            per_token.experts_add(launch, x, routing, experts, scale)
        else:
            add(per_expert.partials_of(launch, routing, experts, live, form))

    attend, store = _op(paged.attend), _op(rope_and_cache)
    join, sample = _op(join_rows), _op(sample)
    mix, index, choose = _op(mix.mix_streams), _op(index.index), _op(index.choose)
    look_up, recall = _op(ngrams.look_up), _op(ngrams.recall)


def native_fp4_works(device: torch.device) -> bool:
    """Whether the card's FP4 instruction gives the portable conversion's value for every byte."""
    try:
        if torch.equal(decode_every_byte(device, True), decode_every_byte(device, False)):
            return True
        problem = "differs from the portable one"
    except TritonError as error:
        problem = f"does not compile ({str(error).splitlines()[0]})"
    logger.warning("This GPU's native FP4 conversion %s. Using the portable one.", problem)
    return False
