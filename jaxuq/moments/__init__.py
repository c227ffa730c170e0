"""Fitting a density to measured averages."""

__all__ = []
