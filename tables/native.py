"""Reverb's compiled server. This is the only module that uses Reverb's private bindings."""

import ctypes
import functools
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from replayline.tables import wire
from replayline.tables.table import Board, Limiter, Table

_BINDINGS = "reverb.libpybind"


def _folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}")
    return Path(spec.origin).parent


@functools.cache
def _bindings() -> Any:
    """Loads just the extension: `import reverb` takes seconds, since it imports TensorFlow."""
    if _BINDINGS not in sys.modules:
        ctypes.CDLL(str(_folder("tensorflow") / "libtensorflow_framework.so.2"))
        path = _folder("reverb") / "libpybind.so"
        spec: Any = importlib.util.spec_from_file_location(_BINDINGS, path)
        sys.modules[_BINDINGS] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_BINDINGS])
    return sys.modules[_BINDINGS]


def _table(table: Table | Board) -> Any:
    reverb = _bindings()
    if isinstance(table, Board):
        sampler = reverb.FifoSelector() if table.mailbox else reverb.HeapSelector(False)
        size, reads, signature = table.capacity, int(table.mailbox), None
        limiter = Limiter(1, 1, -sys.float_info.max, sys.float_info.max)
    else:
        size, reads, limiter = (
            table.stored_items(table.capacity),
            int(table.is_queue),
            table.limiter,
        )
        signature = wire.signature(table.to_json())
        if table.is_queue:
            sampler = reverb.FifoSelector()
        elif table.priority_exponent is not None:
            sampler = reverb.PrioritizedSelector(table.priority_exponent)
        else:
            sampler = reverb.UniformSelector()
    remover, rate_limiter = reverb.FifoSelector(), reverb.RateLimiter(*limiter)
    return reverb.Table(table.name, sampler, remover, size, reads, rate_limiter, [], signature)


def start(tables: Sequence[Table | Board], port: int, scratch: Path, restore: Path | None) -> Any:
    """Starts a server that saves into `scratch`, where it deletes whatever else it finds."""
    reverb = _bindings()
    checkpointer = reverb.create_default_checkpointer(str(scratch), "", restore and str(restore))
    return reverb.Server([_table(table) for table in tables], port, checkpointer)
