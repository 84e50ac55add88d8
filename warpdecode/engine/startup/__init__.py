"""Turns options into an engine that is loaded, checked and warm. Start at build.py."""
