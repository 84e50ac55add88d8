"""Samples each row's token. `reference.py` has the data and the rule, `kernels.py` the Triton."""
