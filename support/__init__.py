"""What the tests and the benchmarks share: tiny checkpoints, and servers to talk to."""
