"""Results on disk and in tables."""

from jaxuq.files.population import virtual_population
from jaxuq.files.storage import load, save

__all__ = ["load", "save", "virtual_population"]
