"""A cheap JAX model that stands in for a simulator, and the error that it makes."""
