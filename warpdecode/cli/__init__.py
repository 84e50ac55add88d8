"""The commands. `main.py` reads the flags, and calls the file that is named after the command."""
