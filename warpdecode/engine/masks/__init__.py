"""Limits which tokens may be sampled: by a grammar (grammar.py) or a budget (thinking.py)."""
