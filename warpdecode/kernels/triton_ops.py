"""The Triton implementation of the ops. Activations are BF16, and all tensors contiguous."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import triton
from torch import Tensor
from triton.errors import TritonError

from warpdecode.kernels.attention import paged as attention
from warpdecode.kernels.gemm import linear
from warpdecode.kernels.gemm.dequant import decode_every_byte
from warpdecode.kernels.moe import grouped as moe_prefill
from warpdecode.kernels.moe import grouped_tma as moe_bulk
from warpdecode.kernels.moe import top_k as routing
from warpdecode.kernels.ops import Batch, Cache, Experts, Norm, Rope, Router, Routing
from warpdecode.kernels.runtime import tiles
from warpdecode.kernels.runtime.launch import Launcher
from warpdecode.kernels.runtime.tuned import load_tuned, tuned_path
from warpdecode.kernels.sampling.kernels import sample
from warpdecode.kernels.sampling.reference import SampleRows, SamplerState
from warpdecode.kernels.warp_decode import per_expert_mma as moe_shared
from warpdecode.kernels.warp_decode import per_expert_tiled as moe_tiled
from warpdecode.kernels.warp_decode import per_token as moe_decode
from warpdecode.kernels.warp_decode import tiles as expert_tiles
from warpdecode.options import MoeKernel
from warpdecode.weights.formats import Weight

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
            tuned=load_tuned(tuned_path(torch.cuda.get_device_name(device))),
        )
        return cls(launch, moe_kernel)

    def with_tiles(self, tuned: Mapping[str, tiles.Tile]) -> "TritonKernels":
        return replace(self, launch=replace(self.launch, tuned=tuned))

    @property
    def name(self) -> str:
        return "Triton, warp decode" if self.moe_kernel == "warp" else "Triton, grouped experts"

    def norm_project(
        self,
        x: Tensor,
        norm: Norm,
        weight: Weight,
        dtype: torch.dtype,
        scale: float = 1.0,
        upcoming: Weight | None = None,
    ) -> Tensor:
        out = x.new_empty(len(x), weight.shape[0], dtype=dtype)
        linear.project(self.launch, x, weight, out, scale, norm, upcoming=upcoming)
        return out

    def project_add(
        self,
        x: Tensor,
        hidden: Tensor,
        weight: Weight,
        scale: float,
        upcoming: Weight | None = None,
    ) -> None:
        linear.project(self.launch, hidden, weight, x, scale, add=True, upcoming=upcoming)

    def attend(self, qkv: Tensor, rope: Rope, cache: Cache, batch: Batch, scale: float) -> Tensor:
        return attention.attend(self.launch, qkv, rope, cache, batch, scale)

    def route(
        self, x: Tensor, norm: Norm, router: Router, batch: Batch, upcoming: Weight | None = None
    ) -> Routing:
        return routing.route(self.launch, x, norm, router, batch, upcoming)

    def experts_add(
        self, x: Tensor, routing: Routing, experts: Experts, batch: Batch, scale: float
    ) -> None:
        num_warp = batch.num_decode if self.moe_kernel == "warp" else 0
        if num_warp < len(x):
            rest = slice(num_warp, None)
            rows = (x[rest], routing.rows(rest)) if num_warp else (x, routing)
            is_bulk = moe_bulk.suits(self.launch, rows[1], experts)
            (moe_bulk.bulk if is_bulk else moe_prefill.grouped)(self.launch, *rows, experts, scale)
        if num_warp:
            args = (self.launch, x[:num_warp], routing.rows(slice(num_warp)), experts, scale)
            tile = self.launch.tile(
                expert_tiles.warp_form,
                tiles.bucket(num_warp),
                experts.sizes[2],
                experts.down.format,
            )
            if tile.form == "rows":
                moe_decode.per_token(*args)
            elif tile.form == "fragments":
                moe_shared.shared_rows(*args, batch.num_live)
            else:
                moe_tiled.tiled_rows(*args, batch.num_live)

    def sample(self, logits: Tensor, samples: SampleRows, state: SamplerState) -> Tensor:
        return sample(self.launch, logits, samples, state)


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
