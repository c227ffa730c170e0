"""Each module has a docstring that gives its method, and `run()`, which yields `Row`s."""
