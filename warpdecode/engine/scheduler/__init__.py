"""Decides what each step computes, in plain Python with no torch.

Start at scheduler.py. It gets pages from prefix_cache.py, which also evicts cached prefixes.
snapshots.py extends that to models with recurrent states.
"""
