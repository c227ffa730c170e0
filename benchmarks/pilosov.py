"""Reproduce the numerical results of Pilosov's report, and fail if they disagree with it."""

import argparse
import sys
from collections.abc import Iterable, Sequence

import jax
import numpy as np

import jaxuq as uq
from jaxuq.problems import heat_rod, skewed_maps


def show(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(f'{c:.3g}' if isinstance(c, float) else str(c) for c in row)} |")
    print(flush=True)


def examples() -> bool:
    """Figures 3, 5 and 6: 50 trials and 10⁵ points for each entry."""
    columns = skewed_maps.table()
    keys = jax.random.split(jax.random.key(0), len(columns))
    means = [skewed_maps.study(c.matrix, key).mean(1) for c, key in zip(columns, keys, strict=True)]
    show(
        ["Example", "Map", *(f"N = {n}" for n in skewed_maps.SIZES)],
        (
            [c.example, c.name, *map("{:.3g} ({:.3g})".format, row, c.published)]
            for c, row in zip(columns, means, strict=True)
        ),
    )
    ratios = np.array(means) / [column.published for column in columns]
    print(
        f"Ratio to published: {ratios.min():.3f} to {ratios.max():.3f}, mean {ratios.mean():.3f}\n"
    )
    return bool(np.abs(ratios - 1).max() <= 0.12 and abs(ratios.mean() - 1) <= 0.04)


def rod() -> bool:
    """Section 7: skewness and scaling, and the Hellinger study at the nine reference points."""
    model, prior, key = heat_rod.model(), heat_rod.prior(), jax.random.key(0)
    J = np.asarray(uq.jacobians(uq.push_forward(model, prior, 4096, key=key)))
    averages = [
        (uq.skewness(J[:, c], average=True), uq.scaling(J[:, c], average=True, unit_rows=True))
        for c in heat_rod.MAPS.values()
    ]
    show(["Map", "Skewness", "Scaling"], zip("ab", *np.array(averages).T, strict=True))

    centres = np.asarray(uq.push_forward(model, heat_rod.REFERENCES).u)
    cells = (np.indices((200, 200)).reshape(2, -1).T + 0.5) / 200
    grid = uq.push_forward(model, prior.from_unit(cells))
    sizes, trials = (400, 1600), 16
    pool = uq.push_forward(model, prior, trials * sizes[-1], key=key, method="monte_carlo")
    xs, us = (np.reshape(array, (trials, sizes[-1], -1)) for array in (pool.x, pool.u))

    def distances(centre: np.ndarray, columns: list[int]) -> list[float]:
        fine = uq.Ensemble(grid.x, np.asarray(grid.u)[:, columns], prior=prior)
        box = heat_rod.observed(fine, centre[columns])
        reference = uq.invert(fine, box, bins=1)
        target = uq.evaluation_points(reference, n=2**14, key=key).weigh(reference)

        def distance(x: np.ndarray, u: np.ndarray) -> float:
            if not box.pdf(u).any():  # No node is in the box, so there is no solution.
                return 1.0
            result = uq.invert(uq.Ensemble(x, u, prior=prior), box, bins=1)
            return float(uq.hellinger(result, target, squared=True))

        return [float(np.mean(list(map(distance, xs[:, :n], us[:, :n, columns])))) for n in sizes]

    rows = []
    for x, centre in zip(heat_rod.REFERENCES, centres, strict=True):
        a, b = (distances(centre, columns) for columns in heat_rod.MAPS.values())
        rows.append([str(x[0]), str(x[1]), *a, *b, b[-1] / a[-1]])
    show(["Left", "Right", *(f"{m}, N = {n}" for m in "ab" for n in sizes), "b / a"], rows)
    return bool(np.allclose(averages, [(1.09, 1.99), (1.52, 2.12)], rtol=0.03))


def error_terms() -> bool:
    """Equation (3.2): the error from the mesh, from the nodes and from the bins, each alone."""
    key, prior, sensors = jax.random.key(0), heat_rod.prior(), (0.25, 0.51)
    accurate = uq.push_forward(heat_rod.model(sensors, 100), prior, 4096, key=key)
    box = heat_rod.observed(accurate, accurate.u.mean(0))
    reference, meshes = uq.invert(accurate, box, bins=1), (6, 12, 24, 48)
    rods = (uq.push_forward(heat_rod.model(sensors, m), prior, 4096, key=key) for m in meshes)
    first = [uq.hellinger(uq.invert(rod, box, bins=1), reference, key=key) for rod in rods]

    # With the identity map, the exact solutions are the observed measure and its histogram.
    square, box, sizes = (
        skewed_maps.prior(),
        skewed_maps.observed(np.eye(2)),
        (256, 1024, 4096, 16384),
    )
    ensembles = (uq.push_forward(lambda x: x, square, n, key=key) for n in sizes)
    second = [uq.hellinger(uq.invert(e, box, bins=1), box, key=key) for e in ensembles]

    fine = uq.push_forward(lambda x: x, square, 2**18, key=key)
    normal, sides = uq.Normal([0.5, 0.5], 0.1), (3, 6, 12, 24)
    third = [uq.hellinger(uq.invert(fine, normal, bins=m), normal, key=key) for m in sides]

    first, second, third = terms = np.array([first, second, third])
    header = ["Elements", "E1", "N", "E2", "Bins a side", "E3"]
    show(header, zip(meshes, first, sizes, second, sides, third, strict=True))
    return bool((np.diff(terms) < 0).all())


def main() -> int:
    parts = {"examples": examples, "rod": rod, "errors": error_terms}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pilosov", description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(parts), help="default all")
    chosen = parser.parse_args().part
    jax.config.update("jax_enable_x64", True)
    failed = [name for name, part in parts.items() if chosen in (None, name) and not part()]
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
