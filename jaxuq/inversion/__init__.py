"""Inverting an observed distribution of outputs."""

__all__ = []
