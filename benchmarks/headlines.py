"""Write the table of ratios, and the README's figures, from the rows on the timings page."""

import contextlib
import io
import re
import statistics
from collections import defaultdict
from typing import Any, NamedTuple

from benchmarks import report

README, PAGE = report.PAGE.parents[1] / "README.md", report.PAGE.with_name("performance.md")
_STIFF, _NOT_STIFF = ".*stiff", "(?!.*stiff)"
# The README's data were simulated from these typical values and spreads.
_TRUTH = {"ka": (1.5, 0.4), "ke": (0.08, 0.25), "volume": (0.5, 0.2)}


class Headline(NamedTuple):
    """`cases`, `peers` and `ours` are patterns. In each case the fastest of the `peers` counts."""

    job: str
    suite: str
    cases: str
    peers: str
    peer: str
    ours: str = ""
    in_readme: bool = False


# fmt: off
HEADLINES = (
    Headline("A population from snapshots, with intervals", "population", "Snapshots", "chi",
             "chi's filter inference", in_readme=True),
    Headline("Non-stiff ODE ensembles", "ensembles", _NOT_STIFF, "vmapped", "vmapped Diffrax",
             in_readme=True),
    Headline("The same", "ensembles", _NOT_STIFF, "numbalsoda", "numbalsoda's faster method"),
    Headline("The same under `jit`", "traced", _NOT_STIFF, "vmapped", "vmapped Diffrax"),
    Headline("The same inside another function", "traced", _NOT_STIFF, "vmapped", "vmapped Diffrax",
             ".*wrapper"),
    Headline("Gradients through non-stiff ensembles", "gradients", "", "vmapped",
             "Diffrax's faster mode", in_readme=True),
    Headline("Stiff ODE ensembles", "ensembles", _STIFF, "numbalsoda", "numbalsoda",
             in_readme=True),
    Headline("The same under `jit`", "traced", _STIFF, "vmapped", "vmapped Diffrax"),
    Headline("Gradients through stiff ensembles", "stiff_gradients", "", "pydiffsol", "pydiffsol"),
    Headline("The same", "stiff_gradients", "", "vmapped", "Diffrax's faster mode"),
    Headline("Stiff models of 1,000 states", "large", "", "SciPy", "SciPy's sparse BDF"),
    Headline("Doses with a lag in x", "dosing", "Lagged", "vmapped", "vmapped Diffrax"),
    Headline("A training step of a neural field", "training", "", "vmapped", "Diffrax's adjoint"),
    Headline("Published SBML models", "sbml", "", "libRoadRunner", "libRoadRunner", in_readme=True),
    Headline("Drawing, solving and fitting 10⁴ flow networks", "flow", "N = 10,000", "SciPy",
             "a loop of SciPy's RK45"),
    Headline("Fitting 20 averages on 10⁵ nodes", "dual", "N = 100,000", "empirical",
             "empirical_calibration", in_readme=True),
    Headline("The same", "dual", "N = 100,000", "Clarabel", "Clarabel"),
    Headline("Hellinger distances on 10⁶ cells", "distances", "1,000,000", "SciPy", "`cKDTree`"),
    Headline("The same on 10⁴ cells", "distances", "10,000", "SciPy", "`cKDTree`"),
    Headline("The best 3 of 100 outputs", "design", "Best 3", "loop", "a loop of NumPy's SVDs"),
    Headline("10⁶ Sobol nodes of a box", "priors", "Box.*1,000,000", "SciPy", "SciPy's `qmc`"),
    Headline("1,000 of them", "priors", "Box.*1,000$", "SciPy", "SciPy's `qmc`"),
    Headline("Reading and checking a table of 10⁵ rows", "workflow", "`read_m.*100,000", "pandas",
             "pandas, with no checks"),
)
# fmt: on


def _section(page: str, suite: str) -> str:
    return page.partition(f"<!-- {suite} -->")[2].partition(f"<!-- /{suite} -->")[0]


def _warm_times(section: str) -> dict[str, dict[str, float]]:
    """The seconds of each run of each case, in a section's first table."""
    times, case = defaultdict(dict), ""
    for line in section.partition("|\n\n")[0].splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) > 2 and (time := re.fullmatch(r"([\d,.]+) (m?)s", cells[2])):
            case = cells[0] or case
            times[case][cells[1]] = float(time[1].replace(",", "")) * (1e-3 if time[2] else 1)
    return times


def _row(headline: Headline, section: str) -> str | None:
    ratios = []
    for case, runs in _warm_times(section).items():
        ours = [time for who, time in runs.items() if re.match(headline.ours, who)]
        peers = [time for who, time in runs.items() if re.match(headline.peers, who)]
        if re.match(headline.cases, case) and ours and peers:
            ratios.append(min(peers) / ours[0])
    if not ratios:
        return None
    title = re.search(r"## (.*)", section)[1].lower()
    anchor = re.sub(r"[^\w -]", "", title).replace(" ", "-")
    ratio = f"{_times(statistics.geometric_mean(ratios))}{' †' * ('release 0.1.0' in section)}"
    spread = f"{_times(min(ratios))} to {_times(max(ratios))}" if len(ratios) > 1 else ""
    return f"| [{headline.job}](timings.md#{anchor}) | {headline.peer} | {ratio} | {spread} |"


def _times(ratio: float) -> str:
    return f"{float(f'{ratio:.2g}'):,g}×"


def _table(rows: Any) -> str:
    table = "\n".join(["| Job | Beside | jaxuq's speed | By model |", "|---|---|--:|--:|", *rows])
    return table + "\n\n† Measured on release 0.1.0." * ("†" in table)


def _recovered(readme: str) -> str:
    """What the README's first example finds, beside the truth."""
    names: dict[str, Any] = {}
    with contextlib.redirect_stdout(io.StringIO()):
        exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], names)
    lines = [
        "| Input | Typical value | True | Spread (SD of log) | True |",
        "|---|---|---|---|---|",
    ]
    for name, row in names["population"].table().iterrows():
        found = [
            f"{row[what]:.3g} ({row[f'{what}_low']:.3g}–{row[f'{what}_high']:.3g}) | {true}"
            for what, true in zip(("typical", "spread"), _TRUTH[name], strict=True)
        ]
        lines.append(f"| {name} | {' | '.join(found)} |")
    return "\n".join(lines)


def write() -> None:
    timings, readme = report.PAGE.read_text(), README.read_text()
    rows = {h: row for h in HEADLINES if (row := _row(h, _section(timings, h.suite)))}
    PAGE.write_text(report.between_markers(PAGE.read_text(), "ratios", _table(rows.values())))
    chosen = [row.replace("(timings", "(docs/timings") for h, row in rows.items() if h.in_readme]
    readme = report.between_markers(readme, "ratios", _table(chosen))
    README.write_text(report.between_markers(readme, "recovered", _recovered(readme)))
