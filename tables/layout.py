"""How steps lie in memory and on the server: rows, packed into blocks.

A row is one step, all fields packed, or the observation that closes an episode. A block is a run
of rows, stored as one Reverb chunk. An item lists its blocks, and its *anchor* is the row among
them where its trained part starts.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from replayline.tables import buffers, nest
from replayline.tables.spec import Array, Frames, Spec
from replayline.tables.windows import Episodes, Transitions, Window

Rows = NDArray[np.void]
Columns = dict[str, NDArray[Any]]

# The values of a row's "kind". How an episode ended is on its closing row, not on its last step,
# so an episode can be ended after that step was sent.
STEP, TERMINAL, TRUNCATED = 0, 1, 2

MAX_ITEM_BYTES = 2**30
ZSTD_LEVEL = -1  # On Atari frames a third faster than level 1, and a few bytes larger.
_IMAGE_BYTES = 1024  # Integer fields of this size are taken for pixels, which compress well.


def packed(fields: Mapping[str, Array]) -> np.dtype[np.void]:
    """A struct of `fields`, the widest first so that alignment wastes the least."""
    ordered = sorted(fields.items(), key=lambda field: -np.dtype(field[1].dtype).alignment)
    return np.dtype([(name, leaf.dtype, leaf.stored_shape) for name, leaf in ordered], align=True)


def opaque(rows: Rows) -> Rows:
    """A view without fields. NumPy copies such rows whole instead of field by field."""
    return rows.view(f"V{rows.dtype.itemsize}")


def as_next(path: str) -> str:
    return f"next_{path}"


class Layout:
    """The row format that follows from a spec and a window."""

    def __init__(self, spec: Spec, window: Window) -> None:
        self.spec, self.window, self.geometry = spec, window, window.geometry
        self.observations = spec.fields("observation")
        self.actions = spec.fields("action")
        states = spec.fields("state")
        #: What a step's row holds besides observation, action and reward.
        self.annotations = spec.fields("extras") | (states if spec.state_every_step else {})
        #: The state that is stored beside the rows, once for each window.
        self.start_states = {} if spec.state_every_step else states
        self.stores_start_state = bool(self.start_states) and not isinstance(
            window, Transitions | Episodes
        )
        self.fields = {
            **self.observations,
            **self.actions,
            **self.annotations,
            "reward": spec.reward,
            "discount": Array(),
            "step": Array((), "int32"),
            "kind": Array((), "uint8"),
        }
        stacks = [leaf.depth for leaf in self.observations.values() if isinstance(leaf, Frames)]
        #: How many rows before a position its frame stacks reach.
        self.history = max(stacks, default=1) - 1
        self.compressed = any(
            isinstance(leaf, Frames)
            or (np.dtype(leaf.dtype).kind in "biu" and leaf.stored_bytes >= _IMAGE_BYTES)
            for leaf in self.fields.values()
        )
        #: Small transitions are cheaper to store finished than as the n + 1 rows that make them.
        self.premade = isinstance(window, Transitions) and not self.compressed
        self.return_dtype = "float64" if spec.reward.dtype == "float64" else "float32"

    def check(self) -> None:
        step_bytes = sum(leaf.stored_bytes for leaf in self.fields.values())
        rows = (self.history + self.geometry.positions) * self.window.rows_per_item
        if rows * step_bytes > MAX_ITEM_BYTES:
            raise ValueError(
                f"an item would hold {rows} steps of {step_bytes} bytes, and the limit is 1 GiB"
            )
        if self.window.rows_per_item > 1 and self.compressed:
            raise ValueError("bundle is for small steps: images and Frames gain nothing from it")
        if isinstance(self.window, Episodes) and self.window.absorbing_action == "random":
            for path, leaf in self.actions.items():
                if None in (leaf.low, leaf.high) or not np.isfinite(leaf.low + leaf.high).all():
                    raise ValueError(f"{path}: random absorbing actions need finite low and high")

    @functools.cached_property
    def row(self) -> np.dtype[np.void]:
        return packed(self.fields)

    @functools.cached_property
    def start_state(self) -> np.dtype[np.void]:
        return packed(self.start_states)

    @functools.cached_property
    def transition(self) -> np.dtype[np.void]:
        """The row of a premade transition."""
        return packed(
            {
                **self.observations,
                **{as_next(path): leaf for path, leaf in self.observations.items()},
                **self.actions,
                **self.annotations,
                "reward": Array(self.spec.reward.shape, self.return_dtype),
                "discount": Array(),
                "n_steps": Array((), "int32"),
                "mask": Array((), "bool"),
            }
        )

    @functools.cached_property
    def block_rows(self) -> int:
        """Rows in a full block: more cost less to store, fewer cost less to sample."""
        if self.premade:
            return self.window.rows_per_item * max(
                1, 1024 // (self.transition.itemsize * self.window.rows_per_item)
            )
        period = self.geometry.period
        wanted = max(4, (self.history + self.geometry.positions) // 4)
        return period * math.ceil(wanted / period)

    def encode(
        self, rows: Rows, starts: NDArray[np.int64], stops: NDArray[np.int64]
    ) -> list[bytes]:
        """The blocks `rows[starts[i]:stops[i]]`, as they are stored."""
        spans = (np.stack([starts, stops], axis=1) * rows.dtype.itemsize).tolist()
        data = rows.view(np.uint8).data
        blocks: Iterable[Any] = (data[start:stop] for start, stop in spans)
        if self.compressed:
            blocks = map(zstandard.ZstdCompressor(level=ZSTD_LEVEL).compress, blocks)
        # Always a copy: what `compress` returns still owns a buffer of the worst-case size.
        return [memoryview(block).tobytes() for block in blocks]

    def decode(self, blocks: Sequence[bytes]) -> tuple[Rows, NDArray[np.int64]]:
        """The rows of `blocks` end to end, and the row at which each block starts."""
        row = self.transition if self.premade else self.row
        measure = zstandard.frame_content_size if self.compressed else len
        counts = np.fromiter(map(measure, blocks), np.int64, len(blocks)) // row.itemsize
        data: Any = b"".join(blocks)
        if self.compressed:
            stream = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
            data = buffers.empty((int(counts.sum()) * row.itemsize,), np.uint8)
            if stream.readinto(data) != len(data):
                raise ValueError("a compressed block is shorter than its header says")
        return np.frombuffer(data, row), counts.cumsum() - counts

    @functools.cached_property
    def to_batch(self) -> Callable[[Mapping[str, Any]], Any]:
        """A function from columns by path to the window's type of batch."""
        has_state = self.stores_start_state or self.spec.state_every_step
        nests = {
            "observation": self.spec.observation,
            "next_observation": self.spec.observation,
            "action": self.spec.action,
            "extras": self.spec.extras,
            "state": self.spec.state if has_state else (),
        }
        batch_type = self.window.batch_type
        parts = [nest.builder(nests.get(name), name) for name in batch_type._fields]
        return lambda columns: batch_type._make([part(columns) for part in parts])
