"""The file itself: an .npz of a format version, a JSON description and named arrays."""

import errno
import json
import os
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxuq.files.schema import FORMAT_VERSION

Arrays = dict[str, np.ndarray]

_VERSION, _DESCRIPTION = "jaxuq_format", "jaxuq_description"
# What `zipfile` makes of a damaged byte depends on the field that it lies in.
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`path` must be a string or a Path, but is a {type(path).__name__}.")
    return Path(path).expanduser()


def write(path: Path, description: Any, arrays: Arrays) -> None:
    """Replace `path` in one step, so that a failure leaves whatever was there."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "The folder of `path` does not exist", str(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"`path` must name a file, but {path} is a folder or a device.")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "`path` is read-only", str(path))
    text = json.dumps(description, allow_nan=False, separators=(",", ":")).encode()
    members: dict[str, Any] = {_VERSION: FORMAT_VERSION, _DESCRIPTION: np.bytes_(text), **arrays}
    try:
        _replace(target, members)
    except OSError as error:  # It names the temporary file, which the user does not know.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def _replace(target: Path, members: dict[str, Any]) -> None:
    partial = target.with_name(f".jaxuq-{uuid.uuid4().hex}.tmp")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            np.savez(file, **members)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[int, Any, Arrays]:
    """The format version, the description and the arrays, once every checksum has passed."""
    with path.open("rb") as file:
        if (start := file.read(2)) != b"PK" and start and not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is not an .npz file, so `save` did not write it.")
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:  # pyright: ignore
                if (name := archive.zip.testzip()) is not None:  # pyright: ignore
                    raise ValueError(f"{name} fails its checksum")
                ours = _VERSION in archive or _DESCRIPTION in archive
                version = _version(archive) if ours else None
                if version is not None and version <= FORMAT_VERSION:
                    arrays = {name: np.asarray(archive[name]) for name in archive.files}
                    return version, json.loads(arrays[_DESCRIPTION].item()), arrays
        except (*_UNREADABLE, KeyError, TypeError) as error:
            raise damaged(path, error) from error
    if version is None:
        raise ValueError(
            f"{path} is an .npz file that `save` did not write: it has no format version. For "
            "another program's arrays, use `Ensemble(x, u)`."
        )
    raise ValueError(
        f"{path} is from a newer jaxuq: its format version is {version}, and this release reads "
        f"up to {FORMAT_VERSION}. Upgrade jaxuq."
    )


def damaged(path: Path, cause: Exception) -> ValueError:
    why = f"{cause} is missing" if isinstance(cause, KeyError) else str(cause).rstrip(".")
    return ValueError(f"{path} is damaged or incomplete: {why}.")


def _version(archive: Any) -> int:
    version = np.asarray(archive[_VERSION]).item()
    if type(version) is not int or version < 1:
        raise ValueError(f"its format version is {version!r}")
    return version
