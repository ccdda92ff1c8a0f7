"""Draws and decodes batches ahead of the learner, by a fixed number at most."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

from replayline.pipeline.reading.sources import Draw, Source, source_for
from replayline.tables import Table
from replayline.tables.assemble import unpack
from replayline.tables.background import Background
from replayline.tables.layout import Columns

_MANY_ITEMS = 128


class Decoded(NamedTuple):
    draw: Draw
    columns: Columns


class Prefetcher:
    """Starts at the first `take`. `before_draw` runs ahead of every request to the servers."""

    def __init__(
        self,
        table: Table,
        background: Background,
        *,
        batch_size: int,
        depth: int,
        time_major: bool,
        before_draw: Callable[[], object],
    ) -> None:
        self._table, self._background, self._depth = table, background, depth
        self._time_major, self._before_draw = time_major, before_draw
        # A second thread pays where most of the work is outside the GIL: in decoding pixels, or
        # in the server, for batches of many items.
        heavy = table.layout.compressed or table.items(batch_size) >= _MANY_ITEMS
        alone = table.is_queue or depth < 2 or len(background.client.shards) > 1
        threads = 2 if heavy and not alone else 1
        self.sources = [
            source_for(table, background, table.items(batch_size)) for _ in range(threads)
        ]
        self._group = max(1, depth // 2)  # Batches for each request.
        lock = threading.Lock()
        self._has_batch, self._has_room = threading.Condition(lock), threading.Condition(lock)
        self.ready: collections.deque[Decoded] = collections.deque()
        self.taken = self._claimed = 0
        self._started = self._wanted = False

    def _room(self) -> int:
        return self.taken + max(self._depth, self._wanted) - self._claimed

    def _claim(self, source: Source, *, wait: bool) -> bool:
        """Reserves room for a group of batches, and asks the server for them."""
        stopped = self._background.stopped
        with self._has_room:
            while wait and self._room() < self._group and not stopped.is_set():
                self._has_room.wait()
            if self._room() < self._group or stopped.is_set():
                return False
            self._claimed += self._group
        self._before_draw()
        source.announce(self._group)
        return True

    def _fill(self, source: Source) -> None:
        layout, claimed = self._table.layout, False
        with contextlib.closing(source):
            while claimed or self._claim(source, wait=True):
                draws = source.draw(self._group)
                with self._has_room:
                    self._claimed -= self._group - len(draws)
                # A lone thread keeps the server busy while it decodes.
                claimed = len(self.sources) == 1 and self._claim(source, wait=False)
                for draw in draws:
                    columns = unpack(
                        layout, draw.chunks, draw.counts, draw.anchors, self._time_major
                    )
                    with self._has_batch:
                        self.ready.append(Decoded(draw, columns))
                        self._has_batch.notify()

    def _wake(self) -> None:
        with self._has_room:
            self._has_room.notify_all()

    def _ask_for_more(self) -> None:
        if self._room() >= self._group:
            self._has_room.notify()

    def _wait(self, check: Callable[[], None] | None) -> None:
        """Waits until a batch is ready. `check` is called meanwhile, and may raise."""
        self._background.check()
        if self.ready:
            return
        if not self._started:
            self._started = True
            self._background.on_stop.append(self._wake)
            for source in self.sources:
                self._background.start(functools.partial(self._fill, source))

        def arrived() -> bool:
            self._background.check()
            if not self.ready:
                self._wanted = True
                self._ask_for_more()
                if check is not None:
                    check()
            return bool(self.ready)

        self._background.client.wait(arrived, self._has_batch, self._table)

    def take(self, check: Callable[[], None] | None = None) -> Decoded:
        while True:  # Another thread may take the batch first.
            self._wait(check)
            with self._has_batch:
                if self.ready:
                    self.taken, self._wanted = self.taken + 1, False
                    self._ask_for_more()
                    return self.ready.popleft()
