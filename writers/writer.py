"""Steps in, items out."""

import atexit
import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from replayline.tables import Client, Episodes, ReplayError, Table
from replayline.tables.background import Background
from replayline.writers.feed import Feed, PriorityFunction
from replayline.writers.fields import batch_shapes, conform
from replayline.writers.staging import Staging
from replayline.writers.streams import Streams

MAX_ENVS = 65_536
_PARTING_SECONDS = 2.0
_PACED_BYTES = 2**30  # What may pile up between two calls of `Reader.due`.

_log = logging.getLogger("replayline")


class WriterCounts(NamedTuple):
    steps: int
    episodes: int
    items: dict[str, int]  # By table.


def _priority_functions(
    tables: list[Table], priority: PriorityFunction | Mapping[str, PriorityFunction] | None
) -> Mapping[str, PriorityFunction]:
    prioritized = [table.name for table in tables if table.is_prioritized]
    if priority is None:
        return {}
    functions = priority if isinstance(priority, Mapping) else dict.fromkeys(prioritized, priority)
    if not functions or not set(functions) <= set(prioritized):
        raise ValueError(f"priority: is for Prioritized tables, and those here are {prioritized}")
    if not all(map(callable, functions.values())):
        raise ValueError("priority: must be a function from a batch to one number for each row")
    return functions


class Writer:
    """Writes the steps of `num_envs` environments into tables that share a spec.

    Complete windows leave within 50 ms, or at `flush`. `append` waits while a table is full or
    rate-limited, so memory stays bounded. Close the writer to send the last windows.

    Args:
        address: HOST:PORT, or a list of them to spread the items over.
        tables: A name or several. By default all the server's tables.
        priority: Maps a batch of finished items to their first priorities; or such functions by
            table. It may be called on another thread. By default items get the current maximum.
        timeout, interrupt: See `Client`.
    """

    def __init__(
        self,
        address: str | Sequence[str],
        tables: str | Sequence[str] | None = None,
        *,
        num_envs: int = 1,
        priority: PriorityFunction | Mapping[str, PriorityFunction] | None = None,
        timeout: float | None = 60.0,
        interrupt: Callable[[], bool] | None = None,
    ) -> None:
        if not isinstance(num_envs, int | np.integer) or not 1 <= num_envs <= MAX_ENVS:
            raise ValueError(f"num_envs must be from 1 to {MAX_ENVS}, not {num_envs!r}")
        self.num_envs = num_envs = int(num_envs)
        self._client = Client(address, timeout=timeout, interrupt=interrupt)
        self._background = Background(self._client)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._background.stop)
            self.tables = self._client.tables([tables] if isinstance(tables, str) else tables)
            first = self.tables[0]
            for table in self.tables:
                if table.spec != first.spec:
                    raise ValueError(
                        f"tables: {first.name!r} and {table.name!r} have different specs; "
                        "give each its own writer"
                    )
            functions = _priority_functions(self.tables, priority)
            #: How many items each table had taken before this writer's.
            self.inserted_before = {t.name: self._client.totals(t)[0] for t in self.tables}
            self._staging = Staging(first.layout, num_envs)
            on_error.pop_all()
        self._streams = Streams(first.layout.row, num_envs)
        self._feeds = [
            Feed(table, self._streams, self._background, functions.get(table.name))
            for table in self.tables
        ]
        limits = [
            min(table.window.max_steps, table.capacity)
            for table in self.tables
            if isinstance(table.window, Episodes)
        ]
        self._max_episode_steps = min(limits, default=2**31 - 2)
        #: Set by `Reader.due`: the tables that are sampled by the thread that writes.
        self.paced: set[str] = set()
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._consistent = True
        self._closed_by: int | None = None  # The thread that called `close`.
        self._free_ticks = 0  # `append` needs no further checks until this many are staged.
        self._background.every_tick(self._linger)
        atexit.register(self._part)

    def append(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        next_observation: Any,
        *,
        extras: Any = None,
        state: Any = None,
        discount: Any = None,
        active: Any = None,
    ) -> None:
        """Adds one step of each environment. Every field is [num_envs, ...] and is copied.

        Args:
            next_observation: What followed the action: at an episode's end the final observation,
                not the one after the reset.
            state: The recurrent state from before `observation` was consumed.
            discount: Multiplies the window's gamma for this step.
            active: False for environments that took no step, whose values are ignored.

        Raises:
            ValueError: Names the bad field. Nothing was added, and the writer stays usable.
        """
        if os.getpid() != self._pid:
            self._client.check_process()
        with self._lock:
            if self._staging.tick >= self._free_ticks:
                self._send()
                self._check_episode_lengths(active)
            self._staging.put(
                observation,
                action,
                reward,
                terminated,
                truncated,
                next_observation,
                extras,
                state,
                discount,
                active,
            )

    def truncate(self, envs: Any = True) -> None:
        """Ends the unfinished episodes of the masked environments, as a time limit would.

        Call it when you reset environments yourself in mid-episode.
        """
        with self._locked():
            self._send()
            self._truncate(self._mask("envs", envs))

    def send(self) -> None:
        """Sends the complete windows now, without waiting for them to be confirmed."""
        with self._locked():
            self._send()

    def flush(self) -> None:
        """Waits until every complete window is in its table."""
        with self._locked():
            self._send()
            for feed in self._feeds:
                if not self._wait(feed, feed.outbox.is_empty):
                    raise self._stuck(feed)
                feed.max_priority.report()

    @property
    def counts(self) -> WriterCounts:
        """What has been sent so far. After `send` or `flush` that is everything appended."""
        items = {feed.table.name: feed.items for feed in self._feeds}
        return WriterCounts(self._streams.steps, self._streams.episodes, items)

    def close(self, timeout: float | None = None) -> None:
        """Truncates unfinished episodes, waits until all items are in, and disconnects.

        What is still unconfirmed after `timeout` seconds is dropped, with a warning. So is what the
        limiter refuses once a `Reader.due` loop has ended, since nobody is left to sample: to keep
        it, call `truncate` and read what is due first. A timeout of 0 drops without a warning.
        """
        if self._background.stopped.is_set():
            return
        self._closed_by = threading.get_ident()  # Frees the lock from a thread that waits.
        deadline = time.monotonic() + (np.inf if timeout is None else timeout)

        def settled(feed: Feed) -> bool:
            return feed.outbox.is_empty() or time.monotonic() >= deadline

        try:
            with self._locked():
                self._check_usable()
                self._drain()
                self._truncate(np.ones(self.num_envs, bool), closing=True)
                for feed in self._feeds:
                    self._wait(feed, functools.partial(settled, feed))
                    dropped = feed.outbox.unconfirmed_items
                    feed.items -= dropped
                    if dropped and timeout != 0:
                        _log.warning(
                            "closed with %d items not in table %r", dropped, feed.table.name
                        )
                    feed.max_priority.report()
                self._raise_priority_error()
        finally:
            atexit.unregister(self._part)
            self._background.stop()
            self._free_ticks = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._part()

    def _part(self) -> None:
        """Saves what it can on the way out, after an error or at the interpreter's exit."""
        with contextlib.suppress(ReplayError):
            self.close(_PARTING_SECONDS)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._client.check_process()
        with self._lock:
            yield

    def _mask(self, name: str, value: Any) -> NDArray[np.bool_]:
        mask = conform(name, value, np.dtype(bool), *batch_shapes(self.num_envs, ()), ())
        return np.broadcast_to(mask, self.num_envs)

    def _check_usable(self) -> None:
        self._background.check()
        if not self._consistent:
            raise ReplayError("the writer was interrupted while cutting windows; make a new one")

    def _check_episode_lengths(self, active: Any) -> None:
        lengths = self._streams.cursor - self._streams.episode_start
        headroom = self._max_episode_steps - lengths
        self._free_ticks = min(self._staging.capacity, int(headroom.min()))
        if self._free_ticks <= 0:
            over = (headroom <= 0) & self._mask("active", True if active is None else active)
            if over.any():
                raise ValueError(
                    f"the episode of environment {over.argmax()} is past the limit of "
                    f"{self._max_episode_steps} steps (the lower of max_steps and capacity); "
                    "call truncate() to store it as it is"
                )

    def _raise_priority_error(self) -> None:
        for feed in self._feeds:
            error, feed.error = feed.error, None
            if error is not None:
                raise error

    def _wait(self, feed: Feed, done: Callable[[], bool]) -> bool:
        """Returns false instead of waiting for samples that only this thread could take."""

        def finished() -> bool:
            self._background.check()
            if self._closed_by not in (None, threading.get_ident()):
                raise ReplayError("the writer was closed while it waited")
            if done() or feed.table.name not in self.paced:
                return done()
            return any(not s.can_insert for s in self._client.statuses(feed.table).values())

        self._client.wait(finished, feed.outbox.changed, feed.table)
        return done()

    def _stuck(self, feed: Feed) -> ReplayError:
        return ReplayError(
            f"{self._client.explain(feed.table)}. This thread is also the reader, so waiting "
            "cannot help: first read the batches that are due"
        )

    def _send(self) -> None:
        self._check_usable()
        if self._staging.tick:
            for feed in self._feeds:
                if not self._wait(feed, feed.outbox.has_room) and feed.outbox.size > _PACED_BYTES:
                    raise self._stuck(feed)
            self._drain()
        self._raise_priority_error()

    def _needed(self) -> NDArray[np.int64]:
        return functools.reduce(np.minimum, (feed.needed for feed in self._feeds))

    def _drain(self) -> None:
        if self._staging.tick:
            self._consistent, self._free_ticks = False, 0
            arrivals = self._streams.extend(self._staging, self._needed())
            for feed in self._feeds:
                feed.take(arrivals, self._staging.start_states)
            self._staging.clear()
            self._consistent = True

    def _truncate(self, envs: NDArray[np.bool_], *, closing: bool = False) -> None:
        self._consistent, self._free_ticks = False, 0
        arrivals = self._streams.truncate(envs, self._needed())
        self._staging.end_episodes(envs)
        for feed in self._feeds:
            feed.take(arrivals, self._staging.start_states, closing=closing)
        self._consistent = True

    def _linger(self) -> None:
        """Sends what a slow or idle actor has left in staging."""
        for feed in self._feeds:
            feed.outbox.reroute()
            feed.max_priority.report()
        if self._lock.acquire(blocking=False):
            try:
                if self._consistent and all(feed.outbox.has_room() for feed in self._feeds):
                    self._drain()
            finally:
                self._lock.release()
