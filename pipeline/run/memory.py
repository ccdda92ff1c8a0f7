"""Estimates a table's memory before a run, and warns if it will not fit."""

import contextlib
import logging
from pathlib import Path

import numpy as np
import psutil
import tree
import zstandard
from rich.filesize import decimal

from replayline.pipeline.run.setup import Setup
from replayline.tables.layout import ZSTD_LEVEL
from replayline.writers import Recorder

_SAMPLE_STEPS = 128
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")

_log = logging.getLogger("replayline")


def _compression(setup: Setup) -> float:
    """How well blocks of this environment's observations compress, under random play."""
    layout = setup.table.layout
    if not layout.compressed:
        return 1.0
    observations = []
    with contextlib.closing(setup.agent.task.make(1)) as envs:
        recorder = Recorder(envs, None, seed=0)
        for _ in range(_SAMPLE_STEPS):
            recorder.step(envs.action_space.sample())
            parts = [recorder.observation[0, -1]] if layout.history else recorder.observation
            observations.append(b"".join(np.asarray(x).tobytes() for x in tree.flatten(parts)))
    starts = range(0, _SAMPLE_STEPS, layout.block_rows)
    blocks = [b"".join(observations[start : start + layout.block_rows]) for start in starts]
    return sum(map(len, blocks)) / sum(
        len(zstandard.compress(block, ZSTD_LEVEL)) for block in blocks
    )


def _available_bytes() -> int:
    available = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # No cgroup, or its limit is "max".
        available = min(available, int(_CGROUP_LIMIT.read_text()))
    return available


def announce_memory(setup: Setup) -> None:
    table = setup.table
    written = table.items(setup.steps // table.layout.geometry.period + 1)
    needed = int(
        min(table.stored_items(table.capacity), written) * table.item_bytes(_compression(setup))
    )
    _log.info("replay will take about %s", decimal(needed))
    if needed > (available := _available_bytes()):
        _log.warning(
            "the table will not fit: %s of memory is available; lower settings.capacity",
            decimal(available),
        )
