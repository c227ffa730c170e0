"""Learn the reference measure, a normal law or a mixture of them, from a population's data."""
