"""The parts of `benchmarks.decode`, the speed table. Start at rows.py, then method.py."""
