"""Speculative decoding: ngram.py guesses tokens, and policy.py chooses which to verify."""
