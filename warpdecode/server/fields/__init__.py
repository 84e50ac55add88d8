"""The request fields that several APIs have in common. Start at `common.py`."""
