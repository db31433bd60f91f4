"""Run with `make bench`. See docs/benchmarks.md for the method."""
