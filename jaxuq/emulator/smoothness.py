"""Learn how fast a simulator's Chebyshev coefficients fall with their degree in each input.

The coefficient of T_k₁(z₁) ⋯ T_k_d(z_d) has a normal prior with the variance Π λ(j, k_j), where
λ(j, 0) = 1 and

    −log λ(j, k) = a_j + b_j (k − 1) + c log k + e log k!

Here a_j says how little input j matters, and b_j, c and e give the geometric, algebraic and
factorial decay of smooth, kinked and entire functions. They maximise the marginal likelihood.
"""

import numpy as np
from numpy.polynomial.chebyshev import chebvander
from scipy.special import gammaln, logsumexp

from jaxuq.emulator.likelihood import Spectrum, Transformed

# A few hundred runs and a sample of the outputs fix these few parameters well enough.
_MOST_RUNS, _MOST_OUTPUTS = 400, 24
_MOST_STEPS = 40


def log_variances(z: np.ndarray, u: np.ndarray) -> np.ndarray:
    """log λ, with a row for each input and a column for each degree from 0. `z` lies in [−1, 1]."""
    from scipy.optimize import minimize  # Slow to import.

    rng, dim = np.random.default_rng(0), z.shape[1]
    runs = rng.permutation(len(z))[:_MOST_RUNS]
    z, u = z[runs], u[runs]
    outputs = Transformed.of(u[:, rng.permutation(np.flatnonzero(np.ptp(u, 0)))[:_MOST_OUTPUTS]])
    k = np.arange(1, 97 if dim == 1 else 41)
    polynomials = chebvander(z.T, k[-1])[..., 1:]
    # The derivatives of −log λ by the parameters (a, b, c, e).
    own, ones = np.eye(dim)[:, :, None], np.ones((dim, 1))
    design = np.vstack([own * k**0, own * (k - 1), [ones * np.log(k), ones * gammaln(k + 1)]])

    def objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        variances = np.exp(-np.minimum(np.tensordot(parameters, design, 1), 100))
        cost, by_log_variance = _cost(polynomials, variances, outputs)
        return cost / len(z), -np.tensordot(design, by_log_variance, 2) / len(z)

    parameters = np.r_[np.full(dim, 1 + np.log(dim)), np.ones(dim), 1.0, 0.3]
    if outputs.knees.size:
        bounds, options = [(0, 30)] * len(parameters), {"maxfun": _MOST_STEPS, "gtol": 2e-3}
        found = minimize(objective, parameters, jac=True, bounds=bounds, options=options)
        parameters = found.x
    return np.pad(-np.tensordot(parameters, design, 1), ((0, 0), (1, 0)))


def _cost(
    polynomials: np.ndarray, variances: np.ndarray, outputs: Transformed
) -> tuple[float, np.ndarray]:
    """An output's mean −log likelihood, summed over its knees and nuggets, and the gradient.

    K is the product of one factor for each input, 1 + Σ λ(j, k) T_k(z) T_k(z′). The derivative by K
    is (C⁻¹ − C⁻¹t tᵀC⁻¹ / σ²) / 2, with C = K + νI (Rasmussen and Williams, equation 5.9).
    """
    factors = 1 + (polynomials * variances[:, None]) @ polynomials.mT
    before = np.cumprod(factors, 0)
    spectrum = Spectrum.of(before[-1])
    costs, squares, parts = spectrum.costs(outputs)
    each = -np.asarray(logsumexp(-costs, (0, 2)))
    shares = np.exp(each[:, None] - costs) / len(each)
    inverses = 1 / (spectrum.values + spectrum.nuggets[:, None])
    knee, output, nugget = likely = np.nonzero(shares > 1e-5)
    scale = np.sqrt(len(spectrum.values) * shares[likely] / squares[likely])
    pulls = (parts[knee, output] * inverses[nugget] * scale[:, None]) @ spectrum.vectors.T
    by_k = (spectrum.vectors * (shares.sum((0, 1)) @ inverses)) @ spectrum.vectors.T
    by_k = (by_k - pulls.T @ pulls) / 2
    gradient = np.empty_like(variances)
    for j in reversed(range(len(factors))):
        by_factor = by_k * before[j - 1] if j else by_k
        gradient[j] = variances[j] * (polynomials[j] * (by_factor @ polynomials[j])).sum(0)
        by_k = by_k * factors[j]
    return each.mean(), gradient
