"""Qwen4's sparse attention: an indexer chooses the groups of four tokens that each row attends to.

A group's key is the mean of its tokens' index keys, normed, and rotated at its first position. A
row scores each complete group with `sum over heads of relu(q . key)`. It sees the best `budget` of
them, the earlier ones among equals, and the up to three tokens of its open group.

The first three tokens of a group keep their raw keys in their notes, and the fourth keeps the
group's. So all of it lies in pages, by position, and needs neither snapshots nor a roll-back.

`index.py` writes keys and scores, `choose.py` picks the best, and `reference.py` is their twin.
"""
