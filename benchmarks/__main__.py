"""Run benchmark suites, each in a process of its own, and write JSON and Markdown tables."""

import argparse
import dataclasses
import importlib
import json
import pkgutil
import subprocess
import sys

import jax

from benchmarks import headlines, report, suites
from benchmarks.harness import OUTPUT

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def run_suite(name: str, dtype: str) -> None:
    jax.config.update("jax_enable_x64", dtype == "float64")
    suite = importlib.import_module(f"benchmarks.suites.{name}")
    if dtype not in getattr(suite, "DTYPES", ("float64",)):
        return
    rows = []
    for row in suite.run():
        rows.append(dataclasses.asdict(row))
        print(f"  {row.case}: {row.who} {report.seconds(row.warm_s)} {row.note}", file=sys.stderr)
    result = {"suite": name, "dtype": dtype, "method": suite.__doc__, "rows": rows}
    result["machine"] = report.machine()
    (OUTPUT / f"{name}-{dtype}.json").write_text(json.dumps(result, indent=1))
    print(report.table(result), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default all")
    parser.add_argument("--dtype", choices=["float64", "float32"], help="default both")
    parser.add_argument("--docs", action="store_true", help="rewrite these suites' tables in docs/")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(sorted(unknown))}")
    names = arguments.suites or SUITES
    dtypes = [arguments.dtype] if arguments.dtype else ["float64", "float32"]
    OUTPUT.mkdir(exist_ok=True)
    failed = []
    if len(names) == len(dtypes) == 1:
        run_suite(names[0], dtypes[0])
    else:
        for name in names:
            for dtype in dtypes:
                command = [sys.executable, "-m", "benchmarks", name, "--dtype", dtype]
                if subprocess.run(command, check=False).returncode:
                    failed.append(name)
    if arguments.docs:
        report.write_docs([name for name in names if name not in failed])
        headlines.write()
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
