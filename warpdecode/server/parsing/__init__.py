"""Reads a model's output as reasoning, text and tool calls. Start at `parser.py`.

A new tool syntax is a file like `json_calls.py`, with its `CallSyntax`, its detection in
`syntax.py` and its entry in `parser.py`. To force such a call, `grammar/reply.py` must spell it.
"""
