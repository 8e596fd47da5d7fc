"""Proves and times the kernels on a GPU. See `python -m benchmarks.gpu --help`."""
