"""Turn benchmark results into the Markdown tables of the timings page."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from benchmarks.harness import OUTPUT

PAGE = Path(__file__).parents[1] / "docs" / "timings.md"


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    details = cpuinfo.read_text() if cpuinfo.exists() else ""
    model = re.search(r"model name\s*: (.*)", details)
    hardware = f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}"
    # The fused kernel's speed follows the width of the vector registers.
    hardware += " (AVX-512)" if "avx512dq" in details else " (AVX2)" if "avx2" in details else ""
    if jax.default_backend() != "cpu":
        hardware = f"{jax.devices()[0].device_kind} and {hardware}"
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "diffrax", "scipy"))
    return f"{hardware}; Python {platform.python_version()}, {packages}"


def seconds(value: float | None) -> str:
    if value is None:
        return ""
    return f"{_rounded(value)} s" if value >= 1 else f"{_rounded(1e3 * value)} ms"


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(result: dict[str, Any]) -> str:
    lines = [
        f"In {result['dtype']}, on {result['machine']}.\n",
        "| Case | Run | Warm | Ratio | First call | Error | Peak MB | Note |",
        "|---|---|--:|--:|--:|--:|--:|---|",
    ]
    first_rows: dict[str, dict[str, Any]] = {}
    for row in result["rows"]:
        first = first_rows.setdefault(row["case"], row)
        compared = row is not first and row["warm_s"] and first["warm_s"]
        cells = (
            row["case"] if row is first else "",
            row["who"],
            seconds(row["warm_s"]),
            f"{_rounded(row['warm_s'] / first['warm_s'])}×" if compared else "",
            seconds(row["first_s"]),
            "" if row["error"] is None else f"{row['error']:.1e}",
            "" if row["peak_mb"] is None else f"{row['peak_mb']:,.0f}",
            row["note"],
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def write_docs(suites: list[str]) -> None:
    """Replace the text between each suite's markers, adding the markers if they are new."""
    page = PAGE.read_text()
    for suite in suites:
        paths = sorted(OUTPUT.glob(f"{suite}-float*.json"), reverse=True)
        results = [json.loads(path.read_text()) for path in paths]
        title, _, method = results[0]["method"].strip().partition("\n")
        heading = f"## {title.rstrip('.')}\n\n`python -m benchmarks {suite}`. {method.strip()}\n"
        page = between_markers(page, suite, "\n".join([heading, *map(table, results)]))
    PAGE.write_text(page)


def between_markers(page: str, name: str, text: str) -> str:
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, found, rest = page.partition(start)
    section = f"{start}\n{text}\n{end}"
    return before + section + rest.partition(end)[2] if found else f"{page}\n{section}\n"
