"""Compiled kernels on disk, under the hash of everything that went into them."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from jaxuq._cache import directory

MAX_FILES = 500

_DIGEST_BYTES = hashlib.sha256().digest_size


def key_of(*ingredients: str) -> str:
    return hashlib.sha256("\0".join(ingredients).encode()).hexdigest()


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    """The stored code, unless it is missing, damaged or another user's."""
    try:
        with open(directory() / f"{key}.kernel", "rb") as file:
            if hasattr(os, "getuid") and os.fstat(file.fileno()).st_uid != os.getuid():
                return None
            seal, code = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return code if seal == _seal(key, code) else None


def write(key: str, code: bytes) -> None:
    """Store code if the disk allows. Other processes see the whole file or none of it."""
    folder = directory()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(".draft", dir=folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_seal(key, code) + code)
            os.replace(draft, folder / f"{key}.kernel")
        finally:
            Path(draft).unlink(missing_ok=True)
        by_age = sorted(
            folder.glob("[0-9a-f]" * 2 * _DIGEST_BYTES + ".kernel"), key=os.path.getmtime
        )
        for path in by_age[:-MAX_FILES]:
            path.unlink()
