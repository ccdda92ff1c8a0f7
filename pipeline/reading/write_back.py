"""Returns new priorities to the shards, off the learner's thread."""

import collections
import contextlib
import threading
from typing import Any

import numpy as np

from replayline.tables import Client, ServerUnavailable, Table, wire
from replayline.tables.max_priority import MaxPriority
from replayline.tables.priorities import checked_priorities

_MAX_WAITING = 1024  # Batches kept for an absent shard. Older ones are stale by then anyway.

_Update = tuple[wire.Keys, wire.Floats]


class WriteBack:
    def __init__(self, client: Client, table: Table) -> None:
        self._client, self._table = client, table
        self.max_priority = MaxPriority(client, table)
        self._waiting: list[collections.deque[_Update]] = [
            collections.deque(maxlen=_MAX_WAITING) for _ in client.shards
        ]
        self._sending = threading.Lock()
        self.used = False

    def add(self, keys: Any, priorities: Any) -> None:
        """Checks the whole update, then queues it."""
        if not self._table.is_prioritized:
            raise ValueError(f"table {self._table.name!r} is not Prioritized")
        keys = np.array(keys)
        if keys.dtype != np.uint64 or keys.ndim != 1:
            raise ValueError(
                f"keys: expected a batch's uint64 vector, got {keys.dtype} of shape {keys.shape}; "
                "a cast loses bits, and the update would reach nothing"
            )
        priorities = checked_priorities(priorities, len(keys))
        if not len(keys):
            return
        if self._table.window.rows_per_item > 1:  # A bundle takes its highest row's priority.
            order = priorities.argsort()[::-1]
            keys, first = np.unique(keys[order], return_index=True)
            priorities = priorities[order[first]]
        shards = keys & np.uint64(0xFF)
        if shards.max() >= len(self._waiting):
            raise ValueError("keys: these did not come from this reader's servers")
        self.used = True
        self.max_priority.observe(priorities.max())
        if len(self._waiting) == 1:
            self._waiting[0].append((keys, priorities))
            return
        for shard in np.unique(shards).tolist():
            own = shards == shard
            self._waiting[shard].append((keys[own] - shards[own], priorities[own]))

    def send(self) -> bool:
        """Sends what waits for shards that are up. Returns whether none is left for those."""
        with self._sending:
            live = self._client.live_shards()
            for shard, waiting in zip(self._client.shards, self._waiting, strict=True):
                if waiting and shard in live:
                    updates = [waiting.popleft() for _ in range(len(waiting))]
                    keys, priorities = map(np.concatenate, zip(*updates, strict=True))
                    with contextlib.suppress(ServerUnavailable):
                        shard.update_priorities(self._table.name, keys, priorities)
                        continue
                    waiting.extendleft(reversed(updates))
            return any(shard.down_since is None for shard in live) or not any(self._waiting)
