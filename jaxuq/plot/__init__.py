"""Pictures of results. Each takes Matplotlib axes as `ax`, or makes them, and returns them."""

from jaxuq.plot.inputs import marginals, pairs
from jaxuq.plot.outputs import predictions

__all__ = ["marginals", "pairs", "predictions"]
