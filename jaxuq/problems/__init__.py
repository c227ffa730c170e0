"""Worked problems, shared by the demo, tests, notebooks and benchmarks."""
