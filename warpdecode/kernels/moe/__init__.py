"""Routing (`top_k.py`) and prefill's expert layer (`grouped.py`). Decode is in `warp_decode/`."""
