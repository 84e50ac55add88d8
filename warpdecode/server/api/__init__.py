"""One file for each API. `completions.py` is the simplest.

A new API is a file here and a route in `server/app.py`. Its `accept` validates the body, and
returns a `Job` and a `Writer`, which may extend the one in `choices_writer` or `blocks_writer`.
"""
