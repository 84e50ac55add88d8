"""Dense projections (`linear.py`), and the inner loops and dequantisation of every kernel."""
