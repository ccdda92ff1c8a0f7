"""Draws batches of items from one shard, from several, or from a queue."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replayline.tables import ServerUnavailable, Table, TableStatus, wire
from replayline.tables.background import Background
from replayline.tables.shard import Shard, Stream

_STATUS_SECONDS = 0.1
_SHARE_DECAY = 0.99
_REMEMBERED_KEYS = 2**16


class Draw(NamedTuple):
    """The items of one batch."""

    keys: wire.Keys  # With the shard's number in the low byte.
    priorities: wire.Floats
    odds: wire.Floats  # Each item's probability, relative to uniform sampling.
    table_sizes: wire.Index  # Of all shards together. `odds / table_sizes` is the probability.
    inserted_at: wire.Index
    anchors: wire.Index
    counts: wire.Index
    chunks: list[bytes]

    def split(self, size: int) -> Iterator["Draw"]:
        """Pieces of `size` items, and then any that are left."""
        bounds = [0, *self.counts.cumsum()[size - 1 : -1 : size].tolist(), len(self.chunks)]
        for i, (start, stop) in enumerate(itertools.pairwise(bounds)):
            columns = [column[i * size : (i + 1) * size] for column in self[:-1]]
            yield Draw._make([*columns, self.chunks[start:stop]])

    @staticmethod
    def join(draws: list["Draw"]) -> "Draw":
        *columns, chunks = zip(*draws, strict=True)
        return Draw._make([*map(np.concatenate, columns), list(itertools.chain(*chunks))])


class Source:
    """Draws from a single server, which answers as its rate limiter allows.

    Each thread needs its own source. `draw` waits out a server's absence, and returns nothing
    only once the reader is closed.
    """

    def __init__(self, table: Table, background: Background, batch_items: int) -> None:
        self._table, self._batch_items = table, batch_items
        self._client, self._stopped = background.client, background.stopped
        self._streams: dict[Shard, Stream] = {}
        self._requested: dict[Shard, int] = {}

    def announce(self, batches: int) -> None:
        """Lets the server work on the next `draw` in the meantime."""
        self._request(dict.fromkeys(self._client.live_shards(), batches * self._batch_items))

    def draw(self, batches: int) -> list[Draw]:
        """From one to `batches` batches."""
        pause = 0.001
        while not self._stopped.is_set():
            if draws := self._attempt(batches):
                return draws
            self._stopped.wait(pause)
            pause = min(1.5 * pause, 0.05)
        return []

    def drop_absent_shards(self) -> None:
        """Called from another thread, it frees `draw` from a shard that has gone silent."""
        for shard, stream in list(self._streams.items()):
            shard.probe()
            if shard.down_since is not None:
                stream.close()

    def close(self) -> None:
        while self._streams:
            self._streams.popitem()[1].close()

    def _attempt(self, batches: int) -> list[Draw]:
        if not self._requested:
            self.announce(batches)
        return [
            draw
            for shard, samples in self._receive().items()
            for draw in self._as_draw(shard, samples, samples.table_size).split(self._batch_items)
        ]

    def _request(self, counts: dict[Shard, int]) -> None:
        for shard, count in counts.items():
            with contextlib.suppress(ServerUnavailable):
                if shard not in self._streams:
                    self._streams[shard] = shard.open(self._table, "SampleStream")
                self._streams[shard].send(wire.sample_request(self._table.name, count))
                self._requested[shard] = count

    def _receive(self) -> dict[Shard, wire.Samples]:
        """The answers to `_request`. Shards that fail are left out."""
        received = {}
        while self._requested:
            shard, count = self._requested.popitem()
            try:
                received[shard] = self._streams[shard].receive_samples(count)
            except ServerUnavailable:
                self._streams.pop(shard).close()
        return received

    def _as_draw(self, shard: Shard, samples: wire.Samples, size: int, share: float = 1) -> Draw:
        """`size` counts the items of all shards, and `share` is this one's part of the draws."""
        keys, priorities, probabilities, inserted_at, anchors, counts, chunks, _ = samples
        keys = keys | np.uint64(self._client.shards.index(shard))
        odds, sizes = probabilities * (share * size), np.full(len(keys), size)
        return Draw(keys, priorities, odds, sizes, inserted_at, anchors, counts, chunks)


class _PlannedSource(Source):
    """Asks a shard only for what its limiter is known to allow, so no shard blocks another."""

    def __init__(self, table: Table, background: Background, batch_items: int) -> None:
        super().__init__(table, background, batch_items)
        self._statuses: dict[Shard, TableStatus] = {}
        self._credits: dict[Shard, int] = {}
        self._refreshed_at = 0.0

    def announce(self, batches: int) -> None:
        """Nothing is asked for before it is planned."""

    def _refresh(self, *, force: bool) -> None:
        if force or time.monotonic() - self._refreshed_at > _STATUS_SECONDS:
            self._statuses = self._client.statuses(self._table)
            self._credits = {shard: s.can_sample for shard, s in self._statuses.items()}
            self._refreshed_at = time.monotonic()

    def _fetch(self, counts: dict[Shard, int]) -> dict[Shard, wire.Samples]:
        self._request({shard: count for shard, count in counts.items() if count})
        fetched = self._receive()
        for shard, count in counts.items():
            self._credits[shard] -= count if shard in fetched or not count else self._credits[shard]
        return fetched


class ShardedSource(_PlannedSource):
    """Draws from each shard in proportion to its total priority, as one big table would."""

    def __init__(self, table: Table, background: Background, batch_items: int) -> None:
        super().__init__(table, background, batch_items)
        self._rng = np.random.default_rng()
        self._exponent = table.priority_exponent or 0.0
        self._mass_per_item: dict[Shard, float] = {}
        # A limiter can keep a shard below its due share. Weights need the share that it really got.
        self._real_over_due = dict.fromkeys(self._client.shards, 1.0)

    def _attempt(self, batches: int) -> list[Draw]:
        size = self._batch_items
        self._refresh(force=not self._credits or min(self._credits.values()) < size)
        shards = [s for s, status in self._statuses.items() if status.size >= status.min_size]
        able = np.array([self._credits[shard] >= size for shard in shards])
        if not able.any():
            return []
        sizes = np.array([self._statuses[shard].size for shard in shards])
        unknown = max(self._mass_per_item.values(), default=1.0)
        due = sizes * np.array([self._mass_per_item.get(shard, unknown) for shard in shards])
        due /= due.sum()
        planned = due * able / (due @ able)
        for shard, ratio in zip(shards, planned / due, strict=True):
            self._real_over_due[shard] += (1 - _SHARE_DECAY) * (ratio - self._real_over_due[shard])
        real = due * [self._real_over_due[shard] for shard in shards]
        shares = dict(zip(shards, real / real.sum(), strict=True))

        counts = self._rng.multinomial(size, planned).tolist()
        fetched = self._fetch(dict(zip(shards, counts, strict=True)))
        for shard, samples in fetched.items():
            mass = samples.priorities[-1] ** self._exponent / samples.probabilities[-1]
            self._mass_per_item[shard] = mass / samples.table_size
        if len(fetched) < np.count_nonzero(counts):
            return []
        return [Draw.join([self._as_draw(s, fetched[s], sizes.sum(), shares[s]) for s in fetched])]


class QueueSource(_PlannedSource):
    """Takes items only once a whole batch is there, so none is stranded in a pending request."""

    def __init__(self, table: Table, background: Background, batch_items: int) -> None:
        super().__init__(table, background, batch_items)
        self._taken: list[Draw] = []
        self._seen: dict[int, None] = {}

    def _unseen(self, draw: Draw) -> list[Draw]:
        """Leaves out items that a writer sent again because their confirmation was lost."""
        keys = (draw.keys >> np.uint64(8)).tolist()
        fresh = [draw]
        if not self._seen.keys().isdisjoint(keys):
            singles = zip(keys, draw.split(1), strict=True)
            fresh = [single for key, single in singles if key not in self._seen]
        self._seen.update(dict.fromkeys(keys))
        if len(self._seen) > 2 * _REMEMBERED_KEYS:
            self._seen = dict.fromkeys(list(self._seen)[-_REMEMBERED_KEYS:])
        return fresh

    def _attempt(self, batches: int) -> list[Draw]:
        size, held = self._batch_items, sum(len(draw.keys) for draw in self._taken)
        self._refresh(force=held + sum(self._credits.values()) < size)
        missing = min(batches, (held + sum(self._credits.values())) // size) * size - held
        if missing <= 0:
            return []
        counts = {}
        for shard in sorted(self._credits, key=lambda shard: -self._credits[shard]):
            counts[shard] = min(self._credits[shard], missing)
            missing -= counts[shard]
        for shard, samples in self._fetch(counts).items():
            self._taken += self._unseen(self._as_draw(shard, samples, samples.table_size))
        if not self._taken:
            return []
        draws = list(Draw.join(self._taken).split(size))
        self._taken = [draws.pop()] if len(draws[-1].keys) < size else []
        return draws


def source_for(table: Table, background: Background, batch_items: int) -> Source:
    sharded = len(background.client.shards) > 1
    kind = QueueSource if table.is_queue else ShardedSource if sharded else Source
    return kind(table, background, batch_items)
