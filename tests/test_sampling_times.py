"""NONMEM's layout as studies fill it: several observables, duplicate assays, scattered times."""

import numpy as np
import pandas as pd
import pytest

import jaxuq as uq

NOMINAL = np.array([0.5, 1, 2, 4, 10, 12, 24, 48])


def study(n=40, scatter=0.03, late=0.0, seed=0):
    """Noise-free decays, and the same subjects' levels at the nominal times."""
    rng = np.random.default_rng(seed)
    rate, start = rng.lognormal(np.log([[0.1], [10]]), 0.1, (2, n))[..., None]
    times = np.round(NOMINAL * (1 + late + scatter * rng.normal(size=(n, len(NOMINAL)))), 2)
    table = {"ID": np.repeat(np.arange(n), len(NOMINAL)), "TIME": times.ravel(), "EVID": 0}
    table["DV"] = (start * np.exp(-rate * times)).ravel()
    return pd.DataFrame(table), start * np.exp(-rate * NOMINAL)


def assert_matches(summary, levels, tolerance, spread=True):
    """The true levels, as a model's outputs at the nominal times, must average to the data."""
    summary = summary.aligned(uq.Labelled(None, NOMINAL), len(NOMINAL))
    assert summary.positions.tolist() == list(range(len(NOMINAL)))
    sampled = np.asarray(summary.assay.sampled(levels))
    np.testing.assert_allclose(summary.mean, sampled.mean(0), rtol=tolerance)
    if spread:
        np.testing.assert_allclose(summary.sd, sampled.std(0, ddof=1), rtol=4 * tolerance)


@pytest.mark.parametrize("late", [0, 0.04])
@pytest.mark.parametrize("without", [[], ["ID", "EVID"]])
def test_scattered_times_give_the_levels_at_the_nominal_ones(late, without):
    table, levels = study(scatter=0.02 if without else 0.03, late=late)
    summary = uq.read_measurements(table.drop(columns=without))
    assert summary.n.tolist() == [40] * 8 and "Pooled" in str(summary)
    assert_matches(summary, levels, 0.01)
    if not late:
        assert [row.time for row in summary.rows] == NOMINAL.tolist()
    everywhere = np.unique(table.TIME)
    matched = everywhere[summary.aligned(uq.Labelled(None, everywhere), len(everywhere)).positions]
    np.testing.assert_allclose(matched, NOMINAL * (1 + late), rtol=0.03)
    with pytest.raises(ValueError, match="none of the model's times"):
        summary.aligned(uq.Labelled(None, NOMINAL[:-1]), 7)


def test_a_column_of_nominal_times_decides():
    table, levels = study(scatter=0.08, late=0.05)
    summary = uq.read_measurements(table.assign(NTIME=np.tile(NOMINAL, 40)))
    assert [row.time for row in summary.rows] == NOMINAL.tolist()
    assert_matches(summary, levels, 0.02)


def test_a_stray_sample_joins_its_nominal_time_and_planned_times_stay_apart():
    table, levels = study(scatter=0)
    table.loc[6, ["TIME", "DV"]] = 25, levels[0, 6] * np.exp(-0.1)
    summary = uq.read_measurements(table)
    assert [row.time for row in summary.rows] == NOMINAL.tolist()
    assert_matches(summary, levels, 1e-3)
    # Each animal is read once, at times that are close and planned. One group lost all but one.
    times = np.repeat(np.arange(40.0, 48), 3)[:-2]
    for table in (
        {"time": times, "y": times % 5},
        {"time": times, "y": times % 5, "id": range(22)},
    ):
        assert len(uq.read_measurements(table, noise=1).rows) >= 7
    one_series = {"time": [1, 2, 3, 4, 24, 25, 26, 27], "y": np.arange(8)}
    assert len(uq.read_measurements(one_series, noise=1).rows) == 8


@pytest.mark.parametrize("n", [3, 200])
def test_samples_that_are_up_to_three_minutes_late(n):
    times = NOMINAL + np.random.default_rng(0).integers(0, 4, (n, 8)) / 60
    table = {"time": times.ravel(), "id": np.repeat(np.arange(n), 8)}
    summary = uq.read_measurements(table | {"y": np.exp(-0.1 * table["time"])}, noise=0.1)
    assert_matches(summary, np.exp(-0.1 * NOMINAL) + np.zeros((2, 1)), 1e-3, spread=False)


def test_troughs_and_peaks_after_a_later_dose_stay_apart():
    nominal = np.array([1, 4, 23.9, 24.5, 25, 167.9, 168.5, 169])
    times = nominal + np.random.default_rng(0).uniform(-0.09, 0.09, (20, 8))
    table = {"ID": np.repeat(np.arange(20), 8), "TIME": times.ravel(), "DV": 1 + times.ravel() % 1}
    summary = uq.read_measurements(table)
    assert summary.aligned(uq.Labelled(None, nominal), 8).positions.tolist() == list(range(8))


@pytest.mark.parametrize("numbered", [False, True])
def test_duplicate_assays_are_one_reading_with_half_the_noise(numbered):
    table, levels = study(scatter=0)
    errors = 0.05 * np.random.default_rng(1).normal(size=len(table))
    twice = [table.assign(DV=table.DV * (1 + errors * s), REP=2 - s) for s in (1, -1)]
    twice = pd.concat(twice).sort_index(kind="stable")
    summary = uq.read_measurements(
        twice if numbered else twice.drop(columns="REP"), relative_noise=0.05
    )
    assert summary.n.tolist() == [40] * 8
    np.testing.assert_allclose(summary.sd, levels.std(0, ddof=1))
    np.testing.assert_allclose(summary.assay.variance(np.ones(8)), 0.05**2 / 2)


def test_duplicates_under_the_limit():
    table = {"ID": [1, 1, 2, 2, 3, 3], "TIME": 1, "EVID": 0, "DV": ["<1", "<1", "<1", 1.1, 2, 2.2]}
    summary = uq.read_measurements(table)
    assert summary.n.tolist() == [3] and summary.mean[0] == pytest.approx((0.5 + 0.5 + 2.1) / 3)


def test_two_observables_are_not_duplicates_and_may_be_renamed():
    table, levels = study(scatter=0)
    both = pd.concat([table.assign(DVID=1), table.assign(DVID=2, DV=1.2 * table.DV)])
    with pytest.raises(ValueError, match="repeats .* two observables"):
        uq.read_measurements(both.drop(columns="DVID"))
    with pytest.raises(ValueError, match="repeats .* two observables"):
        uq.read_measurements(both[(both.DVID == 1) | (both.TIME == 4)].drop(columns="DVID"))
    both["SEX"] = both.ID % 2
    assert uq.read_measurements(both).names[:2] == ("1 at t = 0.5", "2 at t = 0.5")
    summary = uq.read_measurements(both, observable={"effect": 2})
    assert summary.names[0] == "effect at t = 0.5" and "whatever their SEX" in str(summary)
    np.testing.assert_allclose(summary.mean, 1.2 * levels.mean(0))
    with pytest.raises(ValueError, match="'TRT' splits"):
        uq.read_measurements(both.assign(TRT=both.SEX))
