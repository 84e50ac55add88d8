"""What a GPU can do. No other code compares compute capabilities."""

from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True, slots=True)
class Card:
    name: str
    num_sms: int
    shared_bytes: int  # The most that one program may have.
    has_bf16: bool
    has_fp8: bool
    has_pdl: bool  # Programmatic dependent launch.
    has_tma: bool  # With room for its wide tiles, which consumer cards lack.
    has_cudnn_attention: bool
    has_native_fp4: bool  # One instruction converts E2M1.
    has_tensor_memory: bool
    is_hopper: bool  # These two compile differently, so a tile may spill on only one.
    is_blackwell: bool


def make_card(name: str, capability: tuple[int, int], num_sms: int, shared_bytes: int) -> Card:
    major = capability[0]
    return Card(
        name, num_sms, shared_bytes, has_bf16=major >= 8, has_fp8=capability >= (8, 9),
        has_pdl=major >= 9, has_tma=major in (9, 10), has_cudnn_attention=major >= 9,
        has_native_fp4=major >= 10, has_tensor_memory=major in (10, 11),
        is_hopper=major == 9, is_blackwell=major >= 10,
    )  # fmt: skip


@cache
def read_card(device: torch.device) -> Card:
    gpu = torch.cuda.get_device_properties(device)
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return make_card(gpu.name, (gpu.major, gpu.minor), gpu.multi_processor_count, shared_bytes)
