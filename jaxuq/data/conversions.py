"""Turn the spreads that papers print into standard deviations, or into quartiles."""

import numpy as np
from scipy.special import stdtrit

from jaxuq.data import compound
from jaxuq.data.numbers import numbers
from jaxuq.data.published import Measured, Spread
from jaxuq.data.table import Table

# With no per cent sign, CVs are fractions if all are under the first, and per cents if most are
# over the second.
_MOST_AS_FRACTION, _LEAST_AS_PERCENT = 2.0, 3.0
# Limits may lie unevenly about their centre by this share of their distance, from rounding.
_LOPSIDED = 0.15


def prepare(table: Table, each: Measured) -> list[str]:
    """Leave one bare number in each cell of an observable's columns, and list those columns."""
    in_percent = compound.tidy(table, each.values[0]) or "%" in each.values[0]
    for index, spread in enumerate(each.spreads):
        headings = spread.headings
        if spread.kind in ("CI", "IQR") and len(headings) == 1:
            headings = compound.split_pair(table, headings[0]) or headings
        has_signs = [compound.tidy(table, heading) for heading in headings]
        each.spreads[index] = spread._replace(
            headings=headings, percent=spread.percent or any(has_signs)
        )
        if spread.kind in ("SD", "SEM") and any(has_signs) and not in_percent:
            raise ValueError(
                f"The cells under {headings[0]!r} are percentages, and the means are not. If they "
                'are shares of the mean, pass `caption="mean (CV%)"`.'
            )
    return [*each.values, *each.spreads[0].headings]


def counts(table: Table, each: Measured, mark: str, row: np.ndarray) -> np.ndarray:
    if not isinstance(each.n, str):
        return np.full(len(row), each.n)
    n, side = (part[row] for part in numbers(table, each.n, mark))
    for index in row[~(n >= 1) | (n != np.round(n)) | (side != 0)][:1]:
        raise table.error(index, each.n, "but a count must be a whole number, at least 1")
    return n


def standard_deviations(
    table: Table, each: Measured, mark: str, row: np.ndarray, centre: np.ndarray, n: np.ndarray
) -> np.ndarray:
    """In these rows, the SD of the readings, or of their logarithms for a geometric mean."""
    sd, geometric = np.full(len(row), np.nan), each.centre == "geometric mean"
    for spread in each.spreads:
        gaps = np.isnan(sd)
        if gaps.any() and (spread is each.spreads[0] or spread.kind != "CI" or spread.level):
            sd[gaps] = _as_sd(table, spread, mark, row[gaps], centre[gaps], n[gaps], geometric)
    return sd


def _as_sd(
    table: Table,
    spread: Spread,
    mark: str,
    row: np.ndarray,
    centre: np.ndarray,
    n: np.ndarray,
    geometric: bool,
) -> np.ndarray:
    if spread.kind == "CI":
        if spread.level is None:
            raise ValueError(
                f"The table does not give the confidence level of {spread.headings[0]!r}. Pass "
                'it in `caption`, such as "mean (95% CI)".'
            )
        half = _half_widths(table, spread, mark, row, centre, geometric)
        return half * np.sqrt(n) / stdtrit(np.where(n > 1, n - 1, np.nan), (1 + spread.level) / 2)
    value = _not_negative(table, spread.headings[0], mark, row)
    if spread.kind == "geometric SD":
        for index in row[value < 1][:1]:
            cause = "but a geometric SD is a factor of at least 1: e to the SD of the logarithms"
            raise table.error(index, spread.headings[0], cause)
        return np.log(value)
    if spread.kind in ("CV", "geometric CV"):
        cv = value / 100 if _in_percent(table, spread, mark) else value
        return np.sqrt(np.log1p(cv**2)) if geometric else cv * np.abs(centre)
    return value * np.sqrt(n) if spread.kind == "SEM" else value


def _not_negative(table: Table, heading: str, mark: str, row: np.ndarray) -> np.ndarray:
    value, side = (part[row] for part in numbers(table, heading, mark))
    for index in row[(value < 0) | (side != 0)][:1]:
        raise table.error(index, heading, "but a spread must be a number that is not negative")
    return value


def _in_percent(table: Table, spread: Spread, mark: str) -> bool:
    cv = numbers(table, spread.headings[0], mark).value
    cv = cv[cv > 0]
    if spread.percent or not cv.size or np.median(cv) > _LEAST_AS_PERCENT:
        return True
    if cv.max() > _MOST_AS_FRACTION:
        raise ValueError(
            f"The CVs under {spread.headings[0]!r} may be fractions or per cents. Write them as "
            'per cents, and pass a `caption` such as "mean (CV%)".'
        )
    return False


def _half_widths(
    table: Table, spread: Spread, mark: str, row: np.ndarray, centre: np.ndarray, geometric: bool
) -> np.ndarray:
    if len(spread.headings) == 1 and not geometric:
        return _not_negative(table, spread.headings[0], mark, row)
    lower, upper = ends(table, spread, mark, row, centre)
    if geometric:
        for index in row[lower <= 0][:1]:
            raise table.error(index, spread.headings[0], "but a geometric mean's limit is positive")
        lower, centre, upper = np.log([lower, centre, upper])
    # Rounding leans either way, and a wrong kind of interval leans one way in most rows.
    lean = (upper + lower - 2 * centre) / np.where(upper > lower, upper - lower, np.nan)
    known = np.isfinite(lean)
    if known.any() and abs(np.median(lean[known])) > _LOPSIDED:
        raise table.error(
            row[np.nanargmax(np.abs(lean))],
            spread.headings[0],
            f"but the confidence limits of {'a geometric' if geometric else 'an arithmetic'} mean "
            f"lie evenly about it{' on a log scale' * geometric}, and these do not. Say what they "
            'are with `caption`, such as "geometric mean (95% CI)" or "median (IQR)"',
        )
    return (upper - lower) / 2


def ends(
    table: Table, spread: Spread, mark: str, row: np.ndarray, centre: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The ends of an interval about `centre`; NaN where one is missing or beyond a limit."""
    if len(spread.headings) == 1:
        raise ValueError(
            f"The fit needs both ends of the {spread.kind}, as in 0.9–1.5, but the cells under "
            f"{spread.headings[0]!r} have one number each."
        )
    parsed = (numbers(table, heading, mark, 0.0) for heading in spread.headings)
    lower, upper = (np.where(side == 0, value, np.nan)[row] for value, side in parsed)
    for heading, wrong in zip(spread.headings, (lower > centre, upper < centre), strict=True):
        for index in row[wrong][:1]:
            raise table.error(index, heading, f"so the {spread.kind} does not hold its centre")
    return lower, upper
