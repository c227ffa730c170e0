"""Tables in, results out."""

from jaxuq.summary import Summary

__all__ = ["Summary"]
