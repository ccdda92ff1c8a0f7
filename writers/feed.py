"""The way from a writer's streams into one table: cut, pack, prioritize, send."""

import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from replayline.tables import Episodes, Table, wire
from replayline.tables.background import Background
from replayline.tables.layout import Rows, opaque
from replayline.tables.max_priority import MaxPriority
from replayline.tables.priorities import checked_priorities
from replayline.writers.cutter import Cutter
from replayline.writers.outbox import Outbox
from replayline.writers.packing import BlockPacker, Items, TransitionPacker
from replayline.writers.streams import Arrivals, Streams

PriorityFunction = Callable[[Any], Any]


class Feed:
    def __init__(
        self,
        table: Table,
        streams: Streams,
        background: Background,
        priority: PriorityFunction | None,
    ) -> None:
        self.table, self._priority = table, priority
        layout = table.layout
        self._cutter = Cutter(layout, streams)
        self._packer = (TransitionPacker if layout.premade else BlockPacker)(layout, streams)
        #: Each environment's first row that this table may still use.
        self.needed = self._cutter.needed()
        overlaps = -(-layout.geometry.positions // layout.geometry.period)
        self.outbox = Outbox(table, background, stint=8 * overlaps * len(streams.cursor))
        self.max_priority = MaxPriority(background.client, table)
        # Keys leave their low byte for the reader to note the shard in, and are never zero.
        self._first_key = 1 + secrets.randbelow(2**56 - 2**48)
        self.items = 0
        #: What the priority function raised, until the writer passes it on.
        self.error: Exception | None = None

    def _priorities(self, items: Items, keys: wire.Keys) -> wire.Floats:
        if isinstance(self.table.window, Episodes):
            cuts = items.cuts  # Together, an episode's starts weigh the same as any other's.
            left = cuts.ends - cuts.anchors
            starts = np.minimum(left, self.table.window.starts_per_item)
            return np.asarray(starts / (left + cuts.steps))
        if not self.table.is_prioritized:
            return np.ones(len(keys))
        if self._priority is not None:
            row_keys = keys.repeat(self.table.window.rows_per_item)
            about = {"key": row_keys, "weight": np.ones(len(row_keys), np.float32)}
            try:
                given = self._priority(self.table.layout.to_batch(items.columns() | about))
                rows = checked_priorities(given, len(row_keys))
            except Exception as error:  # The items still go out, at the current maximum.
                self.error = error
            else:
                self.max_priority.observe(rows.max())
                return np.asarray(rows.reshape(len(keys), -1).max(axis=1))
        return np.full(len(keys), self.max_priority.current())

    def take(self, arrivals: Arrivals, start_states: Rows, *, closing: bool = False) -> None:
        """Sends every window that `arrivals` complete."""
        if isinstance(self._packer, BlockPacker) and self.table.layout.stores_start_state:
            at = self._cutter.needs_state(arrivals)
            states = opaque(start_states).ravel()[arrivals.slots[at]]
            self._packer.keep_states(arrivals.addresses[at], states)
        cuts = self._cutter.cut(arrivals)
        self.needed = self._cutter.needed()
        for items in self._packer.pack(cuts, self.needed, closing=closing):
            numbers = self._first_key + self.items + np.arange(len(items.anchors))
            keys = numbers.view(np.uint64) << np.uint64(8)
            self.outbox.send(wire.Parcel(keys, self._priorities(items, keys), *items[:5]))
            self.items += len(keys)
        if isinstance(self._packer, BlockPacker):
            self.needed = self._packer.rows_needed(self.needed)
