"""The Triton implementation of the ops. Activations are BF16, and all tensors contiguous."""

import logging
from dataclasses import dataclass

import torch
import triton
from torch import Tensor
from triton.errors import TritonError

from warpdecode.kernels import attention, linear, moe_decode, moe_prefill, rope, routing, tiles
from warpdecode.kernels.dequant import decode_every_byte
from warpdecode.kernels.draws import Draws, DrawState
from warpdecode.kernels.launch import Launcher
from warpdecode.kernels.ops import Batch, Cache, Experts, Norm, Router, Routing
from warpdecode.kernels.sampling import draw
from warpdecode.options import MoeKernel
from warpdecode.weights.weight import Weight

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class TritonKernels:
    launch: Launcher
    moe_kernel: MoeKernel = "warp"

    @classmethod
    def for_gpu(cls, device: torch.device, moe_kernel: MoeKernel = "warp") -> "TritonKernels":
        card = triton.runtime.driver.active.utils.get_device_properties(device.index or 0)
        capability = torch.cuda.get_device_capability(device)
        launch = Launcher(
            num_sms=card["multiprocessor_count"],
            shared_bytes=card["max_shared_mem"],
            generation=capability[0],
            pdl=capability >= (9, 0),
            native_fp4=capability >= (10, 0) and native_fp4_works(device),
        )
        return cls(launch, moe_kernel)

    @property
    def name(self) -> str:
        return "Triton, warp decode" if self.moe_kernel == "warp" else "Triton, grouped experts"

    def norm_project(
        self, x: Tensor, norm: Norm, weight: Weight, dtype: torch.dtype, scale: float = 1.0
    ) -> Tensor:
        out = x.new_empty(len(x), weight.shape[0], dtype=dtype)
        linear.project(self.launch, x, weight, out, scale, norm)
        return out

    def project_add(self, x: Tensor, hidden: Tensor, weight: Weight, scale: float) -> None:
        linear.project(self.launch, hidden, weight, x, scale, add=True)

    def rope_and_cache(
        self,
        qkv: Tensor,
        qk_norms: tuple[Norm, Norm] | None,
        rotary: Tensor,
        cache: Cache,
        batch: Batch,
    ) -> Tensor:
        return rope.rope_and_cache(self.launch, qkv, qk_norms, rotary, cache, batch)

    def attend(self, q: Tensor, cache: Cache, batch: Batch, scale: float) -> Tensor:
        return attention.attend(self.launch, q, cache, batch, scale)

    def route(self, x: Tensor, norm: Norm, router: Router, batch: Batch) -> Routing:
        return routing.route(self.launch, x, norm, router, batch)

    def experts_add(
        self, x: Tensor, routing: Routing, experts: Experts, batch: Batch, scale: float
    ) -> None:
        num_warp = batch.num_decode if self.moe_kernel == "warp" else 0
        few = num_warp <= tiles.max_per_token_tokens(experts.gate_up.format)
        for form, span in (
            (moe_decode.per_token if few else moe_decode.shared_rows, slice(0, num_warp)),
            (moe_prefill.grouped, slice(num_warp, len(x))),
        ):
            if span.start < span.stop:
                form(self.launch, x[span], routing.rows(span), experts, scale)

    def draw(self, logits: Tensor, draws: Draws, state: DrawState) -> Tensor:
        return draw(self.launch, logits, draws, state)


def native_fp4_works(device: torch.device) -> bool:
    """The native conversion has run on no card of ours, so each start-up puts it to the test."""
    try:
        if torch.equal(decode_every_byte(device, True), decode_every_byte(device, False)):
            return True
        problem = "differs from the portable one"
    except TritonError as error:
        problem = f"does not compile ({str(error).splitlines()[0]})"
    logger.warning("This GPU's native FP4 conversion %s. Using the portable one.", problem)
    return False
