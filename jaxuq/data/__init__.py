"""Tables in, results out."""

__all__ = []
