"""Tables in, results out."""

from jaxuq.data.labelled import Arms, Labelled
from jaxuq.data.read import read_measurements
from jaxuq.summary import Summary

__all__ = ["Arms", "Labelled", "Summary", "read_measurements"]
