"""Pictures of results. Each takes Matplotlib axes as `ax`, or makes them, and returns them."""

from jaxuq.plot.inputs import marginals, pairs
from jaxuq.plot.intervals import estimates
from jaxuq.plot.maps import skewness, voronoi
from jaxuq.plot.outputs import predictions
from jaxuq.plot.paths import convergence, lam_path
from jaxuq.plot.snapshots import histograms

__all__ = [
    "convergence",
    "estimates",
    "histograms",
    "lam_path",
    "marginals",
    "pairs",
    "predictions",
    "skewness",
    "voronoi",
]
