"""Delivers parcels to a table's shards, and holds them until they are confirmed."""

import collections
import contextlib
import functools
import random
import threading

from replayline.tables import ServerUnavailable, Table, wire
from replayline.tables.background import Background
from replayline.tables.client import TICK_SECONDS
from replayline.tables.shard import Shard, Stream

MAX_PARCELS = 4  # Unconfirmed, for each shard.


class _Link:
    """One shard's insert stream. After a break it resends, in order, what was not confirmed."""

    def __init__(
        self, shard: Shard, table: Table, background: Background, changed: threading.Condition
    ) -> None:
        self.shard, self._table, self._changed = shard, table, changed
        self.pending: collections.deque[wire.Parcel] = collections.deque()
        self._confirmed = 0  # Items of the first pending parcel.
        self._stream: Stream | None = None
        self._stopped = background.stopped
        background.start(self._run)

    def send(self, parcel: wire.Parcel) -> None:
        self.pending.append(parcel)
        if self._stream is not None:
            self._stream.send(parcel)

    @property
    def unconfirmed_items(self) -> int:
        return sum(len(parcel.keys) for parcel in self.pending) - self._confirmed

    def hang_up(self) -> None:
        """Ends the stream, which leaves in `pending` just the unconfirmed items."""
        if self._stream is not None:
            self._stream.close()
        if self._confirmed:
            self.pending[0] = self.pending[0].after(self._confirmed)
        self._stream, self._confirmed = None, 0

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                with contextlib.suppress(ServerUnavailable):
                    self._deliver()
            finally:
                with self._changed:
                    self.hang_up()
            self._stopped.wait(4 * TICK_SECONDS)

    def _deliver(self) -> None:
        encode = functools.partial(wire.insert_request, self._table.name, held=set())
        stream = self.shard.open(self._table, "InsertStream", encode)
        with self._changed:
            self._stream = stream
            for parcel in self.pending:
                stream.send(parcel)
        while True:
            count = wire.confirmed_items(stream.receive())
            with self._changed:
                if self._stream is not stream:
                    return
                self._confirmed += count
                while self.pending and self._confirmed >= len(self.pending[0].keys):
                    self._confirmed -= len(self.pending.popleft().keys)
                    self._changed.notify_all()


class Outbox:
    """Sends to one shard for `stint` items, then to the next, passing over full or absent ones.

    Overlapping windows share blocks only within a shard, so stints keep copies rare.
    """

    def __init__(self, table: Table, background: Background, stint: int) -> None:
        self.changed = threading.Condition()
        shards = background.client.shards
        self._links = collections.deque(
            _Link(shard, table, background, self.changed) for shard in shards
        )
        self._links.rotate(random.SystemRandom().randrange(len(shards)))
        self._stint, self._sent = stint, 0

    def _usable(self) -> list[_Link]:
        return [link for link in self._links if link.shard.down_since is None] or list(self._links)

    def has_room(self) -> bool:
        with self.changed:
            return any(len(link.pending) < MAX_PARCELS for link in self._usable())

    @property
    def size(self) -> int:
        """Bytes of unconfirmed data."""
        with self.changed:
            return sum(parcel.size for link in self._links for parcel in link.pending)

    @property
    def unconfirmed_items(self) -> int:
        with self.changed:
            return sum(link.unconfirmed_items for link in self._links)

    def is_empty(self) -> bool:
        with self.changed:
            return not any(link.pending for link in self._links)

    def send(self, parcel: wire.Parcel) -> None:
        with self.changed:
            if self._sent >= self._stint:
                self._links.rotate(-1)
                self._sent = 0
            link = min(self._usable(), key=lambda link: len(link.pending) // MAX_PARCELS)
            if link is not self._links[0]:
                self._links.rotate(-self._links.index(link))
                self._sent = 0
            self._sent += len(parcel.keys)
            link.send(parcel)

    def reroute(self) -> None:
        """Moves what waits for an absent shard to one that is up."""
        with self.changed:
            for link in list(self._links):
                if link.pending or link.shard.down_since is not None:
                    link.shard.probe()
                if link.pending and link not in self._usable():
                    link.hang_up()
                    stranded, link.pending = link.pending, collections.deque()
                    for parcel in stranded:
                        self.send(parcel)
