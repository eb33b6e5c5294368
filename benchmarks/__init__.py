"""logicc beside its peers and hand-written torch. Run `python -m benchmarks --help`."""
