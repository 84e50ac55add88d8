"""Warp decode: the expert layer of a decode step, organised by output instead of by expert.

The usual MoE layer sorts tokens by expert, pads each group, runs grouped GEMMs and scatters the
results. With few tokens that bookkeeping is much of the work. Here a program owns some outputs and
fetches what they need. Nothing is atomic, so every run gives the same bits.

Each file has two kernels, gate/up and then down. The rules in `tiles.py` choose between them.

per_token.py    a few tokens: a program owns outputs of one token, and needs no bookkeeping
per_expert.py   more: it owns outputs of one expert, for 8 to 32 of the tokens that chose it

A pair is a token and one of its K experts. The weights are gate_up [E * 2 * I, H] and down
[E * H, I]. The kernels read hidden [T, H] bf16, ids [T, K] int32 and gates [T, K] fp32, and add to
x [T, H] fp32. Between the two is act [T * K, I] bf16: each pair's SwiGLU times its routing gate.

A shared expert is the last of each token's K. The kernels take its own weights as `shared`, which
may have another format, so it needs no launch of its own.
"""
