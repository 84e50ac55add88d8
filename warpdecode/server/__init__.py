"""The HTTP process: text in, text out. It never imports torch.

Start at `app.py`, which has the routes. A file in `api/` validates a body and reads its `Chat`, and
`prompt/` turns that into token ids. `generate.py` runs them on the engine, `parsing/` turns the new
tokens into events, and `respond.py` sends them in the API's own form.
"""
