"""Maps from inputs to readouts."""

__all__ = []
