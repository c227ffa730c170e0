import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("sharded_run.py")


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_four_devices_match_one(processes):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    environment = {**os.environ, "PYTHONPATH": str(SCRIPT.parents[1])}
    children = [
        subprocess.Popen(
            [sys.executable, SCRIPT, *map(str, (port, process, processes))],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for process in range(processes)
    ]
    try:
        for child in children:
            output, _ = child.communicate(timeout=300)
            assert child.returncode == 0 and "all match" in output, output[-4000:]
    finally:
        for child in children:
            child.kill()
