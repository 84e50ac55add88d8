"""Gated DeltaNet: a mixer that folds a sequence into one D by D matrix S for each value head.

q, k and v pass a short causal convolution and SiLU. q and k get unit length, and q is then divided
by sqrt(D). Each token fades S, corrects what it holds for the key, and reads it with the query:

    S *= exp(g)                   g = -exp(log_rate) * softplus(a + rate_bias)
    S += k u^T                    u = sigmoid(b) * (v - S^T k)
    out = norm(S^T q) * silu(z)   or, in Qwen4, sigmoid(z)

`step.py` does that token by token for decode, and `chunked.py` as matrix products for prefill.
`reference.py` is their twin.
"""
