"""Compares a model's kernels with their PyTorch twins. Start at `compare.py`.

Start-up checks the model that it serves, `tune` the layers that it times, and `warpdecode check`
random models of several shapes.
"""
