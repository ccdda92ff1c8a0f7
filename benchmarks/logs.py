"""Keeps Reverb's logging, which has no switch, out of the report."""

import os
import sys


def drop_native_logs() -> None:
    """Discards what C++ writes to standard error. Python's output and tracebacks still show."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
