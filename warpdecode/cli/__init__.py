"""The commands. `main.py` has every flag, and calls the file that is named after the command."""
