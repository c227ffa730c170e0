"""Split a population into subpopulations for as long as the data call for more."""

import dataclasses
import math

import numpy as np

from jaxuq.population.solve import Fitted, finish, run, start
from jaxuq.population.study import Study
from jaxuq.reference.family import Family

MOST_COMPONENTS = 4
_INPUTS_TRIED, _TRIAL_STEPS = 3, 5


def with_components(study: Study, fitted: Fitted, wanted: int | None) -> Fitted:
    """Split until there are `wanted` components, or else while that lowers the BIC."""
    price = math.log(float(np.max(study.statistics.count)))
    while fitted.family.components < (wanted or MOST_COMPONENTS):
        now = fitted.estimate
        # Subpopulations show as misfit, or as an input whose shape was bent far to mimic them.
        bent = np.sum(fitted.family.split(now.phi).shape ** 2, 0).max()
        if wanted is None and max(now.chi2 - now.dof, bent) < price:
            break
        split = _split(study, fitted)
        # A further component has a location for each input, and a share.
        parameters = len(fitted.family.varying) + 1
        if wanted is None and not split.estimate.cost + price * parameters < now.cost:
            break
        fitted = split
    return fitted


def _split(study: Study, fitted: Fitted) -> Fitted:
    """Try a few steps from a split along each of the least normal inputs, and finish the best."""
    family = dataclasses.replace(fitted.family, components=fitted.family.components + 1)
    shape = fitted.family.split(fitted.estimate.phi).shape
    starts = [
        start(study, family, _halved(fitted, family, component, index), 0.0)
        for index in np.argsort(-np.linalg.norm(shape, axis=0))[:_INPUTS_TRIED]
        for component in range(fitted.family.components)
    ]
    searches = [run(study, family, search, _TRIAL_STEPS) for search in starts if search]
    best = min(searches, key=lambda s: s.local.cost(s.local.phi, s.local.predicted) - s.promised)
    return finish(study, family, best)


def _halved(fitted: Fitted, larger: Family, component: int, index: int) -> np.ndarray:
    """Parameters with one component replaced by two that keep its mean and covariance, about.

    The two lie apart along input `index`, and the smaller lies on the side of its longer tail.
    """
    family, phi = fitted.family, fitted.estimate.phi
    law, blocks = family.law(phi), family.split(phi)
    share = float(np.clip(0.5 - 0.05 * blocks.shape[0, index], 0.2, 0.8))
    correlations = law.factor @ law.factor[index]
    # 70% of the input's variance goes between the two.
    gap = math.sqrt(0.7 / (share * (1 - share))) * law.spread[component] * correlations
    narrowed = law.spread[component] * np.sqrt(1 - 0.7 * correlations**2)
    location = np.vstack([law.location, law.location[component] + (1 - share) * gap])
    spread = np.vstack([law.spread, narrowed])
    shares = np.append(law.shares, share * law.shares[component])
    location[component] -= share * gap
    spread[component], shares[component] = narrowed, (1 - share) * shares[component]
    y = np.tile(family.location(phi)[0], (len(shares), 1))
    y[:, list(family.varying)] = location
    return larger.parameters(y, spread, shares, blocks)
