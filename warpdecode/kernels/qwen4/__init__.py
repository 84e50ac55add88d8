"""The kernels of Qwen4's three additions.

`mix.py` adds a block's result to the four residual streams, and mixes the next block's input.

`index.py` chooses the groups of four tokens that each row attends to in sparse attention. A
group's key is the mean of its tokens' index keys, normed, and rotated at its first position. A row
scores each complete group with `sum over heads of relu(q . key)`. It sees the best `budget` of
them, the earlier ones among equals, and the up to three tokens of its open group.

`ngrams.py` adds to the streams what the last two and three tokens hash to. Each stream takes that
value under a gate of its own, and a convolution adds the gated values of 3, 6 and 9 tokens before.

Neither has a state. The first three tokens of a group keep their raw keys in their notes, and the
fourth keeps the group's. Each also keeps its id and its four gates, and values are looked up again.
So all of it lies in pages, by position, and needs neither snapshots nor a roll-back.
"""
