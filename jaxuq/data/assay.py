"""What an assay reads, on average, when the true value is known."""

import dataclasses
import math
from typing import Any

from jaxtyping import Array, Float

from jaxuq._arrays import Quick, library

Outputs = Float[Array, "n r"]

_FAR = 40.0


class Assay(Quick):
    """Normal noise on each readout, and the limits outside which it gives no number.

    A reading under `lower` counts as `stand_in(lower)` and one over `upper` as `upper`. The model's
    outputs get the same treatment as the data, so those values bias nothing.
    """

    noise: Float[Array, " r"]
    relative_noise: Float[Array, " r"]
    lower: Float[Array, " r"] | None = None
    upper: Float[Array, " r"] | None = None
    least_for_log: Float[Array, " r"] | None = None
    """Positive where readings are averaged as logarithms. Lower outputs are raised to it."""
    noise_share: Float[Array, " r"] | None = None
    """The share of one assay's variance that is left once duplicates are averaged."""
    drift: Float[Array, "2 r"] | None = None
    """Where sampling times scatter: how fast the log-mean changes with time, or else the mean."""
    lag: Float[Array, " r"] | None = None
    """With `drift`, how much later the table's time is than the model's."""

    def with_noise(self, noise: Any, relative_noise: Any) -> "Assay":
        return dataclasses.replace(self, noise=noise, relative_noise=relative_noise)

    def if_log(self, logged: Any, otherwise: Any) -> Any:
        """The first for readouts that are averaged as logarithms, and the second for the rest."""
        if self.least_for_log is None:
            return otherwise
        return library(self, otherwise).where(self.least_for_log > 0, logged, otherwise)

    def sampled(self, u: Outputs) -> Outputs:
        """The true values at the table's times, from the outputs at the model's."""
        if self.drift is None or self.lag is None:
            return u
        relative, absolute = self.drift * self.lag
        return u * library(relative).exp(relative) + absolute

    def variance(self, u: Outputs) -> Outputs:
        variance = self.noise**2 + (self.relative_noise * u) ** 2
        return variance if self.noise_share is None else variance * self.noise_share

    def _of_logs(self, u: Outputs) -> tuple[Outputs, Outputs]:
        """`moments`, where a log-reading is that of a lognormal with the mean u and `variance`."""
        xp = library(self, u)
        positive = self.if_log(xp.maximum(u, self.least_for_log), 1)
        variance = xp.log1p((self.noise / positive) ** 2 + self.relative_noise**2)
        mean = self.if_log(xp.log(positive) - variance / 2, u)
        return mean, self.if_log(variance, self.variance(u))

    def read(self, u: Outputs, normal: Outputs) -> Outputs:
        """Simulated readings, from standard normal draws."""
        if self.least_for_log is not None:
            mean, variance = self._of_logs(u)
            return mean + safe_root(variance) * normal
        xp, readings = library(u), u + safe_root(self.variance(u)) * normal
        if self.lower is None or self.upper is None:
            return readings
        lowest = stand_in(xp.where(xp.isfinite(self.lower), self.lower, 0))
        return xp.where(readings < self.lower, lowest, xp.minimum(readings, self.upper))

    def moments(self, u: Outputs) -> tuple[Outputs, Outputs]:
        """The mean and the variance of a reading."""
        if self.least_for_log is not None:
            return self._of_logs(u)
        variance = self.variance(u)
        if self.lower is None or self.upper is None:
            return u, variance
        xp, sd = library(u), safe_root(variance)
        low, high = _score(self.lower, u, sd), _score(self.upper, u, sd)
        low = xp.where((sd == 0) & (u == self.lower), -_FAR, low)
        under, over = xp.ndtr(low), xp.ndtr(-high)
        down = xp.where(xp.isfinite(self.lower), stand_in(self.lower), 0) - u
        up = xp.where(xp.isfinite(self.upper), self.upper, 0) - u
        shift = under * down + over * up + sd * (_pdf(low) - _pdf(high))
        inside = 1 - under - over + low * _pdf(low) - high * _pdf(high)
        square = under * down**2 + over * up**2 + variance * inside
        return u + shift, xp.maximum(square - shift**2, 0)


def stand_in(lower: Any) -> Any:
    """The value that counts for a reading under the limit: half of it, if it is positive."""
    return lower / (1 + (lower > 0))


def chance_at_most(threshold: Array, u: Array, variance: Array) -> Array:
    """The probability that a reading of `u` does not exceed `threshold`."""
    return library(u).ndtr(_score(threshold, u, safe_root(variance)))


def _score(limit: Array, u: Array, sd: Array) -> Array:
    """(limit - u) / sd, finite and with a finite derivative even for no noise or no limit."""
    xp = library(u)
    usable = (sd > 0) & xp.isfinite(limit)
    score = xp.where(usable, limit - u, 0) / xp.where(usable, sd, 1)
    return xp.where(usable, xp.clip(score, -_FAR, _FAR), xp.where(u <= limit, _FAR, -_FAR))


def safe_root(variance: Array) -> Array:
    """The square root, with derivative zero at zero."""
    xp = library(variance)
    return xp.where(variance > 0, xp.sqrt(xp.where(variance > 0, variance, 1)), 0)


def _pdf(z: Array) -> Array:
    return library(z).exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
