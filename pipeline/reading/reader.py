"""Batches out of a table, and priorities back in."""

import contextlib
import functools
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from replayline.pipeline.reading.prefetch import Decoded, Prefetcher
from replayline.pipeline.reading.write_back import WriteBack
from replayline.tables import Client, Episodes, Table
from replayline.tables.assemble import blank_columns
from replayline.tables.background import Background
from replayline.tables.layout import Columns
from replayline.tables.table import MAX_PREFETCH
from replayline.writers import Writer

MAX_BATCH_SIZE = 2**20


def _checked_prefetch(table: Table, batch_size: int, prefetch: int | None) -> int:
    """Refuses at once the settings that could otherwise wait forever."""
    if not isinstance(batch_size, int | np.integer) or not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise ValueError(f"batch_size must be from 1 to {MAX_BATCH_SIZE}, not {batch_size!r}")
    if prefetch is not None and prefetch not in range(MAX_PREFETCH + 1):
        raise ValueError(f"prefetch must be from 0 to {MAX_PREFETCH}, not {prefetch!r}")
    if batch_size % (bundle := table.window.rows_per_item):
        raise ValueError(f"batch_size {batch_size} is not a multiple of the bundle of {bundle}")
    if table.is_queue and batch_size > table.capacity:
        raise ValueError(f"batch_size {batch_size} is above the queue's capacity {table.capacity}")
    if table.samples_per_insert is None:
        return table.default_prefetch if prefetch is None else prefetch
    most = table.read_ahead // table.items(batch_size) - 1
    if most < (prefetch or 0):
        raise ValueError(
            f"batch_size {batch_size} with prefetch {prefetch or 0} reads further ahead than the "
            f"limiter of table {table.name!r} allows; give the Table these settings too"
        )
    return min(table.default_prefetch, most) if prefetch is None else prefetch


class Reader:
    """An endless iterator of NumPy batches. `dataset` gives the same batches as tensors.

    Args:
        address: HOST:PORT, or a list of shards to merge.
        table: May be left out if the server has only one.
        batch_size, prefetch: By default the table's. A new priority applies to every batch but
            the `prefetch` that were already drawn.
        time_major: Yield [T, B, ...] instead of [B, T, ...].
        importance_exponent: Weights are `(N * probability) ** -exponent`, divided by the batch's
            largest. To anneal it, set the attribute or give a function of the batches read so far.
        timeout, interrupt: See `Client`.
    """

    def __init__(
        self,
        address: str | Sequence[str],
        table: str | None = None,
        *,
        batch_size: int | None = None,
        prefetch: int | None = None,
        time_major: bool = False,
        importance_exponent: float | Callable[[int], float] = 0.4,
        timeout: float | None = 60.0,
        interrupt: Callable[[], bool] | None = None,
    ) -> None:
        self._client = Client(address, timeout=timeout, interrupt=interrupt)
        self._background = Background(self._client)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._background.stop)
            self.table, *others = tables = self._client.tables(None if table is None else [table])
            if others:
                raise ValueError(f"table: name one of {[table.name for table in tables]}")
            self.batch_size = self.table.batch_size if batch_size is None else batch_size
            self.prefetch = _checked_prefetch(self.table, self.batch_size, prefetch)
            self.importance_exponent = importance_exponent
            self._exponent(0)
            self._sampled_before = self._client.totals(self.table)[1]
            on_error.pop_all()
        self.time_major = time_major
        self._write_back = WriteBack(self._client, self.table)
        self._prefetcher = Prefetcher(
            self.table,
            self._background,
            batch_size=self.batch_size,
            depth=self.prefetch,
            time_major=time_major,
            before_draw=self._write_back.send,
        )
        self._weighted = self.table.is_prioritized or (
            len(self._client.shards) > 1
            and not (self.table.is_queue or isinstance(self.table.window, Episodes))
        )
        self._inserted_at = np.array([time.time()])
        self._background.every_tick(self._tend)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.table.layout.to_batch(self._next_columns())

    @functools.cached_property
    def dataset(self) -> Any:
        """A `tf.data.Dataset`. All its iterators share this reader's one stream of batches."""
        from replayline.pipeline.reading.dataset import as_dataset  # Loads TensorFlow.

        layout = self.table.layout
        example = blank_columns(layout, self.batch_size, self.time_major)
        return as_dataset(self._next_columns, example, layout.to_batch)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Checks the priorities and sends them in the background. Works inside `tf.function`.

        Raises:
            ValueError: A priority is NaN, infinite or negative. None of them was applied.
        """
        self._check()
        tf = sys.modules.get("tensorflow")
        if tf is not None and tf.inside_function():
            tf.numpy_function(self.update_priorities, [keys, priorities], [])
        else:
            self._write_back.add(keys, priorities)

    def flush(self) -> None:
        """Waits until the new priorities are in the table."""
        self._check()
        self._client.wait(self._write_back.send)
        self._write_back.max_priority.report()

    def ready(self) -> bool:
        """Whether the next batch would come without waiting for a writer."""
        self._check()
        if self._prefetcher.ready:
            return True
        credits = [status.can_sample for status in self._client.statuses(self.table).values()]
        batch = self.table.items(self.batch_size)
        if self.table.is_queue:
            return sum(credits) >= batch
        return max(credits, default=0) >= batch * max(self.prefetch, 1)

    def due(self, *writers: Writer) -> int:
        """How many batches to read now, when one thread both writes and learns.

        Reading that many after each run of appends keeps to the table's `samples_per_insert`, and
        neither side ever waits for the other. Pass all of the table's writers, and call it once
        before the first append: that is how they learn that nobody else will sample.
        """
        table, limiter = self.table, self.table.limiter
        if not table.is_queue and table.samples_per_insert is None:
            raise ValueError(f"table {table.name!r} has no samples_per_insert to keep to")
        if len(self._client.shards) > 1:
            raise ValueError("due() needs a single server; with shards, use ready()")
        if not writers or any(table.name not in writer.inserted_before for writer in writers):
            raise ValueError(f"writers: needs one or more that write to table {table.name!r}")
        inserted = min(writer.inserted_before[table.name] for writer in writers)
        for writer in writers:
            writer.paced.add(table.name)
            writer.send()
            inserted += writer.counts.items[table.name]
        if not table.is_queue:
            inserted -= limiter.min_size
        owed = inserted * limiter.samples_per_insert - self._sampled_before
        return max(0, math.floor(owed / table.items(self.batch_size)) - self._prefetcher.taken)

    @property
    def sample_age(self) -> float:
        """Mean seconds since the latest batch's items were inserted, to within a second."""
        return max(0.0, time.time() - 0.5 - float(self._inserted_at.mean()))

    def close(self) -> None:
        """Sends the last priorities, if the server is up, and disconnects."""
        if self._background.stopped.is_set():
            return
        try:
            self._check()
            self._write_back.send()
            self._write_back.max_priority.report()
        finally:
            self._background.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self) -> None:
        self._client.check_process()
        self._background.check()

    def _exponent(self, batches: int) -> float:
        given = self.importance_exponent
        exponent = float(given(batches) if callable(given) else given)
        if not 0 <= exponent <= 1:
            raise ValueError(f"importance_exponent must be from 0 to 1, not {exponent}")
        return exponent

    def _next_columns(self, check: Callable[[], None] | None = None) -> Columns:
        return self.take(check).columns

    def take(self, check: Callable[[], None] | None = None) -> Decoded:
        """The next batch as flat columns, with how it was drawn: for adapters to other formats."""
        self._client.check_process()
        exponent = self._exponent(self._prefetcher.taken)
        draw, columns = self._prefetcher.take(check)
        self._inserted_at = draw.inserted_at
        if self._weighted:
            weights = ((draw.odds.min() / draw.odds) ** exponent).astype(np.float32)
            # Once the learner sets priorities, new items would only echo the old maximum.
            if self.table.is_prioritized and not self._write_back.used:
                self._write_back.max_priority.observe(draw.priorities.max())
        else:
            weights = np.ones(len(draw.keys), np.float32)
        bundle = self.table.window.rows_per_item
        columns["key"], columns["weight"] = draw.keys.repeat(bundle), weights.repeat(bundle)
        return Decoded(draw, columns)

    def _tend(self) -> None:
        self._write_back.send()
        self._write_back.max_priority.report()
        if len(self._client.shards) > 1:
            for source in self._prefetcher.sources:
                source.drop_absent_shards()
