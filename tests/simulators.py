"""Simulators for worker processes to import. They load neither JAX nor jaxuq."""

import os
import time

import numpy as np

TIMES = np.linspace(0.1, 6, 60)
LOWER, UPPER = np.array([1, 0.1, 1, 0]), np.array([3, 0.8, 2.5, 1.0])


def ringing(x):
    """A damped oscillation on a rising baseline, for one input or for rows of them."""
    size, damping, frequency, level = np.moveaxis(np.asarray(x)[..., None], -2, 0)
    wave = size * np.exp(-damping * TIMES) * np.cos(frequency * TIMES)
    return wave + level * (1 - np.exp(-TIMES / 2))


def specimens(rng, n):
    return LOWER + (UPPER - LOWER) * rng.beta([8, 4, 10, 6], [8, 10, 6, 4], size=(n, 4))


def logged(x, log, fails_above=np.inf, dies_above=np.inf, seconds=0.0):
    """It adds a line to `log` for each run that ends, in whichever process it is."""
    assert type(x) is np.ndarray and x.dtype == np.float64
    time.sleep(seconds)
    if x[0] > dies_above:
        os._exit(1)
    with open(log, "a") as file:
        print(*x.tolist(), file=file)
    if x[0] > fails_above:
        raise ArithmeticError("the mesh folded")
    return [x[0] + x[1], x[0] * x[1]]
