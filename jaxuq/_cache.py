"""Where the package keeps files between programs."""

import os
from pathlib import Path


def directory() -> Path:
    if chosen := os.environ.get("JAXUQ_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxuq"
