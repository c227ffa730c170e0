"""Results on disk."""

from jaxuq.files.storage import load, save

__all__ = ["load", "save"]
