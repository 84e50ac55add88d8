"""Weight matrices, and the safetensors files that they come from. Start at formats.py.

A new weight format goes in formats.py. Then layouts.py recognises it in a checkpoint, quantize.py
rounds to it, model/quantization.py admits its config and kernels/gemm/dequant.py reads it on a GPU.
"""
