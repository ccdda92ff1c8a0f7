"""Each environment's recent rows, in order, with a closing row after every episode.

A row's *address* is its environment in the high bits and its number in the low ones. So one
sorted array can span all environments, and nothing below loops over them.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replayline.tables.layout import TERMINAL, TRUNCATED, Rows, opaque
from replayline.writers.staging import Staging

Index = NDArray[np.int64]

ENV_SHIFT = 46


def ranges(starts: Index, counts: Index) -> Index:
    """`arange(start, start + count)` for each pair, end to end."""
    ends = counts.cumsum()
    return np.asarray(np.repeat(starts - ends + counts, counts) + np.arange(counts.sum()))


class Arrivals(NamedTuple):
    """New steps, in order of time and then of environment, and new closing rows."""

    addresses: Index
    steps: Index  # Counted from the episode's start.
    serials: Index  # Counted from the environment's first step, with it in the high bits.
    slots: Index  # Where in the flattened staging arrays each step is.
    closings: Index  # Sorted.


class Streams:
    """The row at an environment's `cursor` holds the latest next observation, for now."""

    def __init__(self, row: np.dtype[np.void], num_envs: int) -> None:
        origin = np.arange(num_envs) << ENV_SHIFT
        self.cursor, self.episode_start, self.serial = origin.copy(), origin.copy(), origin.copy()
        self._base = origin  # The address of the first row that is still in the buffer.
        self._buffer: Rows = np.zeros((num_envs, 2), row)
        self._reindex()
        self.steps = self.episodes = 0

    def _reindex(self) -> None:
        self.rows: Rows = self._buffer.reshape(-1)
        self._shift = np.arange(len(self._base)) * self._buffer.shape[1] - self._base

    def index(self, addresses: Index) -> Index:
        """Where in `rows` the addresses are, until the next `extend`."""
        return np.asarray(addresses + self._shift[addresses >> ENV_SHIFT])

    def _make_room(self, ends: Index, needed: Index) -> None:
        """Makes every address up to `ends` fit, by dropping the rows before `needed`."""
        old = self._buffer
        moving = ends - self._base >= old.shape[1]
        if not moving.any():
            return
        if 2 * (most := (ends - needed).max() + 1) > old.shape[1]:
            self._buffer, moving[:] = np.zeros((len(old), 3 * most), old.dtype), True
        source, target = opaque(old), opaque(self._buffer)
        starts, stops = (needed - self._base).tolist(), (self.cursor + 1 - self._base).tolist()
        for env in moving.nonzero()[0].tolist():
            target[env, : stops[env] - starts[env]] = source[env, starts[env] : stops[env]]
        self._base = np.where(moving, needed, self._base)
        self._reindex()

    def extend(self, staging: Staging, needed: Index) -> Arrivals:
        """Takes in the staged steps. Rows before the addresses `needed` may be dropped."""
        ticks, num_envs = staging.tick, len(self.cursor)
        active, terminated = staging.active[:ticks], staging.terminated[:ticks]
        ended = (terminated | staging.truncated[:ticks]) & active
        widths = active.astype(np.int64) + ended
        after = self.cursor + widths.cumsum(axis=0)
        addresses = after - widths
        starts = np.maximum.accumulate(np.vstack([self.episode_start, after * ended]))
        steps = addresses - starts[:-1]
        serials = active.cumsum(axis=0) + (self.serial - 1)
        self._make_room(after[-1], needed)

        slots = np.flatnonzero(active)
        staging.steps["step"][:ticks] = steps
        staged = opaque(staging.steps[:ticks]).ravel()
        taken = slice(None) if len(slots) == active.size else slots
        opaque(self.rows)[(addresses + self._shift).ravel()[taken]] = staged[taken]

        # The successor of each episode's last step, and of each environment's latest one.
        marked = np.flatnonzero(ended | (active & (serials == serials[-1])))
        successors = addresses.ravel()[marked] + 1
        index = successors + self._shift[marked % num_envs]
        opaque(self.rows)[index] = opaque(staging.successors).ravel()[marked]
        closing = ended.ravel()[marked]
        self.rows["step"][index] = steps.ravel()[marked] + 1
        self.rows["kind"][index] = closing * np.where(terminated.flat[marked], TERMINAL, TRUNCATED)

        self.cursor, self.episode_start, self.serial = after[-1], starts[-1], serials[-1] + 1
        self.steps += len(slots)
        self.episodes += int(closing.sum())
        return Arrivals(
            addresses.ravel()[taken],
            steps.ravel()[taken],
            serials.ravel()[taken],
            slots,
            np.sort(successors[closing]),
        )

    def truncate(self, envs: NDArray[np.bool_], needed: Index) -> Arrivals:
        """Closes the unfinished episodes of `envs` on their latest next observation."""
        closing = envs & (self.cursor > self.episode_start)
        closings = self.cursor[closing]
        self._make_room(self.cursor + closing, needed)
        self.rows["kind"][self.index(closings)] = TRUNCATED
        self.cursor = self.cursor + closing
        self.episode_start = np.where(closing, self.cursor, self.episode_start)
        self.episodes += len(closings)
        none = closings[:0]
        return Arrivals(none, none, none, none, closings)
