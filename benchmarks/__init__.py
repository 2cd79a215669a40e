"""Speed and memory, each beside its limit or its peer. Run `python -m benchmarks --help`."""
