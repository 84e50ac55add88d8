"""Turns a `Conversation` into token ids, through the chat template. Start at `prepare.py`."""
