"""The window engine: says where windows start, and when each is complete."""

from typing import NamedTuple

import numpy as np

from replayline.tables.gather import gather
from replayline.tables.layout import Layout
from replayline.writers.streams import ENV_SHIFT, Arrivals, Index, Streams, ranges


class Cuts(NamedTuple):
    """Complete windows, as addresses."""

    anchors: Index  # The first trained step.
    steps: Index  # The anchor's number within its episode.
    firsts: Index  # The first row needed, for burn-in and frame history.
    lasts: Index  # The last row needed.
    ends: Index  # The episode's closing row, for windows that waited for it.


class Cutter:
    """Tracks the open windows of one table, for all environments at once."""

    def __init__(self, layout: Layout, streams: Streams) -> None:
        self._geometry, self._streams = layout.geometry, streams
        self._reach = layout.geometry.burn_in + layout.history
        self._open = np.empty((3, 0), np.int64)  # The anchors' addresses, steps and serials.

    def _count(self, arrivals: Arrivals) -> Index:
        """What the period counts: steps of the episode, or of the whole stream."""
        crosses = self._geometry.edge == "cross"
        return arrivals.serials & ((1 << ENV_SHIFT) - 1) if crosses else arrivals.steps

    def needs_state(self, arrivals: Arrivals) -> Index:
        """The arrivals at which some window's burn-in, or else its trained part, starts."""
        count = self._count(arrivals)
        burn_in, _, _, period, _ = self._geometry
        return np.flatnonzero((count == 0) | ((count + burn_in) % period == 0))

    def needed(self) -> Index:
        """Each environment's first row that an open or future window may use."""
        streams = self._streams
        if self._geometry.edge == "hold":
            return streams.episode_start
        needed = np.maximum(streams.cursor - self._reach, streams.episode_start)
        anchors, steps, _ = self._open
        np.minimum.at(needed, anchors >> ENV_SHIFT, anchors - np.minimum(steps, self._reach))
        return needed

    def _starts(self, arrivals: Arrivals) -> Index:
        """The address, step and serial of each window that opens now, as three rows."""
        _, _, _, period, edge = self._geometry
        if edge != "hold":
            new = np.stack([arrivals.addresses, arrivals.steps, arrivals.serials])
            return new if period == 1 else new[:, self._count(arrivals) % period == 0]
        # These open only as their episode ends, so a long episode costs nothing meanwhile.
        closings = arrivals.closings
        lengths = gather(self._streams.rows, "step", self._streams.index(closings))
        counts = -(-lengths // period)
        steps = ranges(np.zeros_like(closings), counts) * period
        return np.stack([np.repeat(closings - lengths, counts) + steps, steps, steps])

    def cut(self, arrivals: Arrivals) -> Cuts:
        """Opens the windows that start among `arrivals`, and returns the complete ones."""
        _, length, lookahead, period, edge = self._geometry
        candidates = np.hstack([self._open, self._starts(arrivals)])
        anchors, steps, serials = candidates
        envs = anchors >> ENV_SHIFT

        # Every window that an earlier closing row ended is gone, so only the new ones matter.
        closings = np.append(arrivals.closings, np.iinfo(np.int64).max)
        ends = closings[closings.searchsorted(anchors)]
        lasts = np.minimum(anchors + (length + lookahead - 1), ends)
        if edge != "cross":
            complete = lasts < self._streams.cursor[envs]
            adds_steps = (steps == 0) | (ends - anchors > length - period)
            sent = np.flatnonzero(complete & (adds_steps | (edge == "hold")))
        else:
            complete = serials + length <= self._streams.serial[envs]
            sent = np.flatnonzero(complete)
            order = arrivals.serials.argsort()
            last_steps = arrivals.serials.searchsorted(serials[sent] + length - 1, sorter=order)
            lasts[sent] = arrivals.addresses[order[last_steps]] + 1

        self._open = candidates[:, np.flatnonzero(~complete)]
        anchors, steps = anchors[sent], steps[sent]
        firsts = anchors - np.minimum(steps, self._reach)
        return Cuts(anchors, steps, firsts, lasts[sent], ends[sent])
