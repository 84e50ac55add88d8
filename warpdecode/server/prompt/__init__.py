"""Turns a `Chat` or a text into token ids, through the chat template. Start at `prepare.py`."""
