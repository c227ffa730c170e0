"""The file to which each run of a simulator is added as it finishes.

It has a line of JSON for each run, after one that marks the format. A line is written whole or,
if the machine goes down, cut short, and a line that was cut short is skipped.
"""

import contextlib
import functools
import hashlib
import inspect
import json
import os
import tempfile
import threading
import time
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxuq._cache import directory

_HEADER = b'{"jaxuq_checkpoint": 1}\n'
# A written line outlives its process. Only a power cut can lose the lines since the last sync.
_SECONDS_BETWEEN_SYNCS = 1.0


class Run(NamedTuple):
    """The outputs `u` of one `arm` of a model at `x`, with the `code_digest` of its function."""

    arm: str
    code: str
    x: list[float]
    u: list[float]


class Checkpoint:
    """The user's file, or else one in the cache folder, which lasts until its call succeeds."""

    def __init__(self, path: Any, call: bytes) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise TypeError(f"`checkpoint` must be a path, but is a {type(path).__name__}.")
        self.temporary, self.runs = path is None, 0
        self._lock, self._synced = threading.Lock(), time.monotonic()
        try:
            self.path = _new_path(call) if path is None else Path(path).expanduser()
            self._begin()
        except OSError as error:
            error.add_note("Finished runs are kept in that file. Give another as `checkpoint`.")
            raise

    def _begin(self) -> None:
        if self.path.exists() and not self.path.is_file():
            raise ValueError(f"`checkpoint` must name a file, but {self.path} is not one.")
        with self.path.open("a+b") as file:
            file.seek(0)
            if not (start := file.read(len(_HEADER))):
                file.write(_HEADER)
            elif start.strip() != _HEADER.strip():
                raise ValueError(
                    f"`checkpoint` must be a new file or one that `push_forward` wrote, but "
                    f"{self.path} holds something else."
                )
            else:
                file.seek(-1, os.SEEK_END)
                file.write(b"" if file.read() == b"\n" else b"\n")

    def read(self) -> Iterator[Run]:
        with self.path.open("rb") as file:
            for line in file:
                try:
                    run = Run(**json.loads(line))
                except (ValueError, TypeError):
                    continue
                self.runs += 1
                yield run

    def add(self, run: Run) -> None:
        """Any thread may call this, also after the call that made the file was interrupted."""
        line = json.dumps(run._asdict()).encode() + b"\n"
        with self._lock, self.path.open("ab") as file:
            file.write(line if file.tell() else _HEADER + line)
            self.runs += 1
            if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:
                file.flush()
                os.fsync(file.fileno())
                self._synced = time.monotonic()

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._lock:
            if self.temporary and (error is None or not self.runs):
                self.path.unlink(missing_ok=True)
        if error is not None and self.runs:
            error.add_note(
                f"{self.runs:,} finished runs are kept. To go on from them, repeat the call with "
                f"`checkpoint={str(self.path)!r}`."
            )


def _new_path(call: bytes) -> Path:
    """Its name starts with a hash of the call's nodes and code, so that a repeat can find it."""
    folder, name = directory() / "runs", hashlib.sha256(call).hexdigest()[:16]
    with contextlib.suppress(OSError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(exist_ok=True)
    if not os.access(folder, os.W_OK):
        folder = Path(tempfile.mkdtemp(prefix="jaxuq-"))
    # Only the user knows whether a program behind the function has changed since.
    left = {path: path.stat().st_size for path in folder.glob(f"{name}-*.jsonl")}
    if max(left.values(), default=0) > len(_HEADER):
        warnings.warn(
            "A call like this was cut short, and its finished runs were kept. If the model is the "
            f"same, stop and pass `checkpoint={str(max(left, key=left.__getitem__))!r}` to use "
            "them. Otherwise delete that file.",
            RuntimeWarning,
            stacklevel=5,
        )
    return folder / f"{name}-{uuid.uuid4().hex[:8]}.jsonl"


def code_digest(function: Any) -> str:
    """A hash, the same in every process, of a function's code and of the numbers that it reads.

    It follows the functions of the same module. It cannot see other modules, files or programs.
    """
    digest, seen = hashlib.sha256(), {}

    def visit(value: Any) -> None:
        if isinstance(value, bool | int | float | str | bytes | os.PathLike | None):
            digest.update(repr(value).encode())
        elif isinstance(value, np.ndarray | np.generic):
            digest.update(value.tobytes())
        elif id(value) not in seen:
            seen[id(value)] = value
            for part in _parts(value, getattr(_unwrapped(function), "__module__", None)):
                visit(part)

    visit(function)
    return digest.hexdigest()[:16]


def _unwrapped(function: Any) -> Any:
    return _unwrapped(function.func) if isinstance(function, functools.partial) else function


def _parts(value: Any, module: str | None) -> list[Any]:
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.iscode(value):
        return [value.co_code, value.co_consts, value.co_names]
    if inspect.isfunction(value) and value.__module__ == module:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, named]
    if type(value).__module__ == module:
        methods = list(filter(inspect.isfunction, vars(type(value)).values()))
        return [methods, getattr(value, "__dict__", None)]
    return [getattr(value, "__name__", type(value).__name__)]
