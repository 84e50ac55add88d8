"""The engine's processes, one for each rank. The server's end is client.py, theirs worker.py."""
