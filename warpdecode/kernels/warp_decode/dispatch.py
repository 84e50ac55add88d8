"""Runs the form of warp decode that suits the number of tokens."""

from torch import Tensor

from warpdecode.kernels.ops import Experts, Routing
from warpdecode.kernels.runtime.launch import Launcher
from warpdecode.kernels.runtime.tiles import bucket
from warpdecode.kernels.warp_decode import per_expert_mma, per_expert_tiled, per_token, tiles


def warp_decode(
    launch: Launcher, x: Tensor, routing: Routing, experts: Experts, scale: float, num_live: Tensor
) -> None:
    E, _, I = experts.sizes
    form = launch.tile(tiles.warp_form, bucket(len(x)), I, experts.down.format, E).form
    if form == "per_token":
        per_token.experts_add(launch, x, routing, experts, scale)
    elif form == "mma":
        per_expert_mma.experts_add(launch, x, routing, experts, scale, num_live)
    else:
        per_expert_tiled.experts_add(launch, x, routing, experts, scale, num_live)
