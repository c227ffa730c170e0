"""The first answer.

The time from starting Python to its exit, with empty caches of compiled code: the median of five
runs, taken in turn. The README's example is run as it stands there. The second example has the same
model, and fits the same summary with `push_forward` on 10⁵ nodes and `fit_moments`. The target for
each is at most three times `import diffrax`.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row

DTYPES = ("float32",)
ROOT = Path(__file__).parents[2]
BY_MOMENTS = """
ensemble = uq.push_forward(model, prior, 100_000, key=jax.random.key(0))
print(uq.fit_moments(ensemble, data))
"""


def run() -> Iterator[Row]:
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[0]
    scripts = {
        "`import diffrax`": "import diffrax",
        "the README's example": example,
        "with `fit_moments`": example[: example.index("population = ")] + BY_MOMENTS,
    }
    times = zip(*([*map(seconds, scripts.values())] for _ in range(5)), strict=True)
    for index, (who, runs) in enumerate(zip(scripts, times, strict=True)):
        yield Row("a new process", who, statistics.median(runs), note="target ≤ 3×" * (index > 0))


def seconds(script: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"JAXUQ_CACHE_DIR": folder, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        command, start = [sys.executable, "-c", script], time.perf_counter()
        subprocess.run(command, env=os.environ | caches, cwd=ROOT, check=True, capture_output=True)
        return time.perf_counter() - start
