"""The model. Start at transformer.py; a new family also needs config.py and names.py."""
