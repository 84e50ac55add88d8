import logging

import torch
import triton
import triton.language as tl

from warpdecode.kernels import triton_ops
from warpdecode.kernels.gemm import dequant, upcast

MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
VALUES = MAGNITUDES + [-value for value in MAGNITUDES]
EVERY_BYTE = [VALUES[code] for byte in range(256) for code in (byte & 15, byte >> 4)]


def test_the_portable_fp4_conversion_is_exact(triton_device):
    assert dequant.decode_every_byte(triton_device, native_fp4=False).tolist() == EVERY_BYTE


@triton.jit
def _arrange(pairs, out):
    at = pairs + 4 * tl.arange(0, 2)
    bits = upcast._in_order(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3))
    tl.store(out + tl.arange(0, 16), bits.reshape(16))


def test_the_native_instructions_results_are_put_in_order(triton_device):
    halves = torch.arange(16, dtype=torch.int16, device=triton_device)
    out = torch.empty_like(halves)
    _arrange[(1,)](halves.view(torch.int32), out)
    assert torch.equal(out, halves)


def test_a_wrong_native_conversion_is_reported_and_not_used(monkeypatch, caplog):
    right = torch.tensor(EVERY_BYTE)
    for native, works in ((right, True), (right.roll(1), False)):
        results = {True: native, False: right}
        monkeypatch.setattr(triton_ops, "decode_every_byte", lambda _, n, r=results: r[n])
        with caplog.at_level(logging.WARNING):
            assert triton_ops.native_fp4_works(torch.device("cpu")) == works
        assert ("Using the portable one" in caplog.text) != works
