"""Typical values, spreads and subpopulations, from a model and a table."""
