"""Readers, returns, agents and the `replayline` command."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from replayline.pipeline.reading.reader import Reader

__all__ = ["Reader"]


def __getattr__(name: str) -> Any:
    """Imports on first use, which keeps `--help` and the pytest plugin quick."""
    if name == "Reader":
        from replayline.pipeline.reading.reader import Reader

        return Reader
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
