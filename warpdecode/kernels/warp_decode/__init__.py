"""Warp decode: the expert layer of a decode step, organised by output instead of by expert.

The usual MoE layer sorts tokens by expert, pads each group, runs grouped GEMMs and scatters the
results. With few tokens that bookkeeping is much of the work. Here a program owns some outputs and
fetches what they need. Nothing is atomic, so every run gives the same bits.

Each form is one file with two kernels, gate/up and then down. `dispatch.py` runs the form that the
rules in `tiles.py` choose.

per_token.py          a few tokens: a program owns outputs of one token, and needs no bookkeeping
per_expert_mma.py     more: it owns outputs of one expert, for up to 8 of the tokens that chose it
per_expert_tiled.py   the most: the same for all of them, with the weights in shared memory

A pair is a token and one of its K experts. The weights are gate_up [E * 2 * I, H] and down
[E * H, I]. The kernels read hidden [T, H] bf16, ids [T, K] int32 and gates [T, K] fp32, and add to
x [T, H] fp32. Between the two is act [T * K, I] bf16: each pair's SwiGLU times its routing gate.

A shared expert is the last of each token's K. The kernels take its own weights as `shared`, which
may have another format, so it needs no launch of its own.
"""
