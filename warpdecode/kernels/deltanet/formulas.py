"""The arithmetic that both DeltaNet forms share, inside their kernels."""

import triton
import triton.language as tl


@triton.jit
def load_decay(layer, head):
    return tl.exp(tl.load(layer.log_rate + head)), tl.load(layer.rate_bias + head)


@triton.jit
def load_ba(layer, head, t, mask):
    at = layer.ba + t * (2 * layer.HEADS) + head
    return tl.load(at, mask, 0.0), tl.load(at + layer.HEADS, mask, 0.0)


@triton.jit
def gates(ba, decay):
    """Return how strongly tokens write, and the logarithm of what they leave of the state."""
    rate, bias = decay
    b, a = ba[0], ba[1] + bias
    return tl.sigmoid(b), -rate * tl.where(a > 20, a, tl.log(1 + tl.exp(tl.minimum(a, 20))))


@triton.jit
def convolve(past, now, taps):
    """Return the convolution, and the past for the next token."""
    total = past[0] * taps[0] + past[1] * taps[1] + past[2] * taps[2] + now * taps[3]
    return total, [past[1], past[2], now]


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def inverse_length(vectors, AXIS: tl.constexpr):
    return tl.rsqrt(tl.sum(vectors * vectors, AXIS, keep_dims=True) + 1e-6)


@triton.jit
def normed(layer, reads):
    return reads * tl.rsqrt(tl.sum(reads * reads, 1, keep_dims=True) / layer.D + layer.eps)
