"""The manual's code runs as users run it."""

import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def users_process():
    """A new interpreter, with JAX's defaults: float32, and XLA's optimiser on."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process


def run(name, code, folder):
    os.chdir(folder)
    os.environ["MPLBACKEND"] = "Agg"
    assert not jax.config.jax_enable_x64
    assert not jax.config.read("jax_disable_most_optimizations")
    namespace = {"__name__": "__main__"}
    for index, block in enumerate(code):
        exec(compile(block, f"{name}, block {index + 1}", "exec"), namespace)
    jax.config.update("jax_enable_x64", False)
    return len(code)


def case(page):
    is_quick = page.stem in ("README", "tutorial")
    return pytest.param(page, id=page.name, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize("page", [*map(case, filter(blocks, PAGES))])
def test_a_pages_code_runs(page, tmp_path, users_process):
    assert users_process.submit(run, page.name, blocks(page), tmp_path).result()
    assert "jaxuq" in "".join(blocks(page))


def test_importing_loads_nothing_heavy_and_sets_nothing():
    program = (
        "import sys, jax, jaxuq; "
        "heavy = 'matplotlib pandas cantera libsbml numba tqdm scipy.stats'.split(); "
        "print([name for name in heavy if name in sys.modules], jax.config.jax_enable_x64)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] False\n"


def test_the_demo_prints_a_summary_and_draws(tmp_path, monkeypatch, capsys):
    from jaxuq.__main__ import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["jaxuq"])
    main()
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line[:2] == "c2"]
    ((_, _, low, _, high, true, _, least, _, most, true_sd),) = rows
    assert float(low) < float(true) < float(high) < 1.1 * float(low)
    assert float(least) < float(true_sd) < float(most)
    assert (tmp_path / "jaxuq_demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_demo_solves_the_papers_problem_and_names_its_readouts(tmp_path, monkeypatch, capsys):
    from jaxuq.__main__ import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["jaxuq", "--scenario", "B"])
    main()
    printed = capsys.readouterr().out
    assert "20 averages: converged" in printed and "v3 at t = 10" in printed
