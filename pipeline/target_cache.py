"""Computed targets, kept by item key for as long as they stay true."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


class TargetCache:
    """Holds the targets of the `capacity` items that were computed last. 0 holds none.

    A key must always stand for the same row, so bundles and episode chunks cannot be cached.

    Args:
        pad_to: `compute` gets a multiple of this many rows, or the whole batch, so that a
            compiled function sees few shapes.

    Attributes:
        requested, computed: How many rows were asked for, and how many went to `compute`.
    """

    def __init__(self, capacity: int, *, pad_to: int = 1) -> None:
        if capacity < 0:
            raise ValueError(f"capacity must be at least 0, not {capacity}")
        if pad_to < 1:
            raise ValueError(f"pad_to must be at least 1, not {pad_to}")
        self._capacity, self._pad_to = capacity, pad_to
        self._targets: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self._version: object = None
        self.requested = self.computed = 0

    def __len__(self) -> int:
        return len(self._targets)

    def targets(
        self, keys: ArrayLike, version: object, compute: Callable[[NDArray[np.int64]], ArrayLike]
    ) -> NDArray[Any]:
        """The [B, ...] targets of a batch, from at most one call of `compute`.

        Args:
            keys: The batch's `key`.
            version: Everything besides the item that a target depends on, such as a tuple of the
                target network's update count and sigma. Any change empties the cache.
            compute: Maps row numbers of the batch to those rows' targets, [rows, ...].
        """
        if version != self._version:
            self._targets.clear()
            self._version = version
        wanted, known = np.asarray(keys).tolist(), self._targets
        missing = {key: row for row, key in enumerate(wanted) if key not in known}
        if missing:
            size = min(len(wanted), len(missing) + -len(missing) % self._pad_to)
            fresh = np.array(compute(np.resize(list(missing.values()), size)))
            if fresh.shape[:1] != (size,):
                raise ValueError(f"compute got {size} rows, but gave the shape {fresh.shape}")
            # A view of a row would keep its whole batch in memory.
            rows = fresh if fresh.ndim == 1 else map(np.copy, fresh)
            known.update(zip(missing, rows, strict=False))
            self.computed += size
        self.requested += len(wanted)
        targets = np.array([known[key] for key in wanted])
        while len(known) > self._capacity:
            known.popitem(last=False)
        return targets
