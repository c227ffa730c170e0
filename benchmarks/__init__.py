"""Timings of jaxuq beside its peers. Run `python -m benchmarks --help`."""
