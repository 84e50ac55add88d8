"""Causal attention over the paged KV cache. Start at `attend` in `paged.py`."""
