"""Distances between measures."""

__all__ = []
