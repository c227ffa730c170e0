"""Choosing what to measure."""

__all__ = []
