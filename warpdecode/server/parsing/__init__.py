"""Reads a model's output as reasoning, text and tool calls. Start at `parser.py`.

A new tool syntax is a file like `json_calls.py`, with entries in `syntax.py`, `parser.py` and
`options.py`. To force such a call, `grammar/reply.py` must spell it.
"""
