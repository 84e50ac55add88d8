"""Writes the grammars of structured output and of forced tool calls. Start at `reply.py`."""
