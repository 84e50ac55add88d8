"""What every launch needs: the card, a tile and the launcher. Start at `launch.py`."""
