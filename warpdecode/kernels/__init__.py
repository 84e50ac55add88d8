"""The ops that the model calls (`ops.py`), in Triton (`triton_ops.py`) and in `reference.py`."""
