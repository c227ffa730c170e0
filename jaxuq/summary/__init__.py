"""Statistics of a population, as columns whose averages a fit matches."""

from jaxuq.summary.summary import Summary

__all__ = ["Summary"]
