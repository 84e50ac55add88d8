"""Runs a planned step on the device, and samples its tokens. Start at runner.py."""
