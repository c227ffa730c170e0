"""Which observations lie outside the model's range, judged from the nodes' outputs alone.

An observation is outside the convex hull of its nearest outputs if a plane through it has them all
on one side. Their distances from that plane are their *depths*. The hull stops a little short of
the true edge of the range, by about the gap between successive depths, so the least depth is
compared with those gaps.
"""

from typing import Any

import numpy as np

from jaxuq._neighbours import query, tree_of

_PROBES = 128
_SURE_SHARE = 0.4
_ROUNDING = 1e-5  # A distance that counts as zero, in observed standard deviations.
_NEWTON_STEPS = 8
_BLOCK = 2048


def some_of(rows: np.ndarray, count: int) -> np.ndarray:
    """The positions of up to `count` rows. A stride would fall in step with Sobol points."""
    if len(rows) <= count:
        return np.arange(len(rows))
    return np.random.default_rng(0).choice(len(rows), count, replace=False)


def out_of_reach(outputs: Any, samples: np.ndarray, inputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Which samples are lost, and which may be, given a tree of the `outputs`.

    The two differ where the evidence is weak. Data that end at the edge of the range also leave
    some samples just outside the hull, but few of those are surely beyond it.
    """
    verdicts = np.zeros((4, len(samples)), bool)
    outside, likely, surely, far = verdicts
    probes = np.unique(np.r_[some_of(samples, _PROBES), samples.argmin(0), samples.argmax(0)])
    verdicts[:, probes] = _judge(outputs, samples[probes], inputs)
    if likely.any() and len(probes) < len(samples):
        # Only samples near a probe that is outside the hull need the test.
        suspect = outside[probes][query(tree_of(samples[probes]), samples, 3)[1]].any(1)
        for block in np.array_split(np.flatnonzero(suspect), 1 + suspect.sum() // _BLOCK):
            verdicts[:, block] = _judge(outputs, samples[block], inputs)
    return likely if surely.sum() >= _SURE_SHARE * outside.sum() else far, likely


def _judge(outputs: Any, samples: np.ndarray, inputs: int) -> np.ndarray:
    """Whether each is outside the hull, likely beyond the edge, surely beyond it, and far off."""
    dim = min(inputs, samples.shape[1])
    distances, near = query(outputs, samples, 16 * (dim + 1))
    offsets = outputs.data[near] - samples[:, None]
    # Far off is further from the nearest output than that is from its own neighbours.
    spacing = np.linalg.norm(offsets[:, : 4 * (dim + 1)] - offsets[:, :1], axis=2).max(1)
    far = distances[:, 0] > spacing + _ROUNDING
    if dim < samples.shape[1]:
        # The range is a curved surface, and its edge is sought in the tangent plane.
        centred = offsets - offsets.mean(1, keepdims=True)
        offsets = offsets @ np.linalg.eigh(centred.mT @ centred)[1][..., -dim:]
    depths = _depths(offsets)
    # A depth over the next j gaps together has a chance of about 2⁻ʲ inside the range. The plane
    # was fitted to `dim` outputs, whose gaps do not count.
    ranks = np.minimum([0, dim + 1, 2 * dim + 4], depths.shape[1] - 1)
    margins = depths[:, ranks] - depths[:, :1]
    beyond = (depths[:, :1] > margins) & (distances[:, :1] > _ROUNDING)
    return np.vstack([beyond.T | far, far])


def _depths(offsets: np.ndarray) -> np.ndarray:
    """Sorted depths n·offset, where Newton's method for min Σ exp(-n·offset) gives the normal n.

    Outside the hull n grows towards the normal of the nearest face. Inside, a depth is negative.
    """
    depths, identity = np.zeros(offsets.shape[:2]), np.eye(offsets.shape[2])
    active = np.arange(len(offsets))
    for _ in range(_NEWTON_STEPS):
        rows, current = offsets[active], depths[active]
        terms = np.exp(current.min(1, keepdims=True) - current)[:, None]
        hessian, slope = (rows.mT * terms) @ rows, (terms @ rows).mT
        ridge = 1e-10 * np.trace(hessian, axis1=1, axis2=2) + 1e-30
        step = np.linalg.solve(hessian + ridge[:, None, None] * identity, slope)
        depths[active] += (rows @ step)[..., 0]
        # A small Newton decrement means that the sum has a minimum, as it does only inside.
        active = active[(step * slope).sum((1, 2)) > 0.1 * terms.sum((1, 2))]
    return np.sort(depths)
