"""Compares the Triton kernels with their PyTorch twins. Start at `compare.py`."""
