"""Decides what each step computes, in plain Python with no torch.

Start at scheduler.py. It gets pages from prefix_cache.py, which also evicts cached prefixes.
host_cache.py keeps those, and snapshots.py extends it all to models with recurrent states.
"""
