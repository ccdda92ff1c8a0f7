"""Packs complete windows into the chunks that their items refer to."""

import functools
import secrets
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replayline.tables.assemble import assemble
from replayline.tables.gather import gather
from replayline.tables.layout import Columns, Layout, Rows, opaque
from replayline.tables.wire import Keys
from replayline.writers.cutter import Cuts
from replayline.writers.streams import ENV_SHIFT, Index, Streams, ranges

_PARCEL_BYTES = 64 * 2**20


class Items(NamedTuple):
    """What a `Parcel` needs besides keys and priorities."""

    anchors: Index
    counts: Index
    refs: Keys
    chunks: dict[int, bytes]
    keep: frozenset[int]
    columns: Callable[[], Columns]  # The items as a learner would see them.
    cuts: Cuts


def _nonce() -> np.uint64:
    """Added to addresses, it gives chunk keys that differ from every other writer's."""
    return np.uint64(secrets.randbits(64))


def _chunks(keys: Keys, payloads: NDArray[np.object_] | list[bytes]) -> dict[int, bytes]:
    return dict(zip(keys.tolist(), payloads, strict=True))


class BlockPacker:
    """Stores each row once, in a block that all the windows over it share."""

    def __init__(self, layout: Layout, streams: Streams) -> None:
        self._layout, self._streams = layout, streams
        self._block_nonce, self._state_nonce = _nonce(), _nonce()
        self._sealed = streams.cursor.copy()  # Each environment's first row outside any block.
        self._starts = self._stops = np.empty(0, np.int64)  # The live blocks, by address.
        self._payloads: NDArray[np.object_] = np.empty(0, object)
        self._states: dict[int, bytes] = {}
        # A parcel stays small on the wire, and as the batch that a priority function sees.
        positions = 1 if layout.geometry.edge == "hold" else layout.geometry.positions
        item_bytes = positions * (layout.history + 1) * layout.row.itemsize
        self._parcel_items = max(1, _PARCEL_BYTES // (item_bytes + layout.start_state.itemsize))

    def keep_states(self, addresses: Index, states: Rows) -> None:
        self._states.update(zip(addresses.tolist(), states.tolist(), strict=True))

    def rows_needed(self, needed: Index) -> Index:
        """No priority function looks at an episode's rows, so its blocks are enough."""
        return self._sealed if self._layout.geometry.edge == "hold" else needed

    def _encode(self, starts: Index, stops: Index) -> list[bytes]:
        index = self._streams.index(starts)
        return self._layout.encode(self._streams.rows, index, index + stops - starts)

    def _seal(self, cuts: Cuts) -> None:
        """Puts every row that `cuts` use into a block. Blocks end where later windows will."""
        streams, sealed = self._streams, self._sealed
        _, length, lookahead, _, edge = self._layout.geometry
        self._sealed = sealed.copy()
        if edge == "hold":  # Full blocks need not wait, uncompressed, for the episode's end.
            past_first_window = streams.cursor - streams.episode_start - (length + lookahead)
            full = streams.cursor - past_first_window % self._layout.block_rows
            np.maximum(sealed, full, out=self._sealed)
        np.maximum.at(self._sealed, cuts.lasts >> ENV_SHIFT, cuts.lasts + 1)
        addresses = ranges(sealed, self._sealed - sealed)
        if not len(addresses):
            return
        steps = gather(streams.rows, "step", streams.index(addresses))
        past_first_window = steps - (length + lookahead)
        opens = (steps == 0) | (past_first_window % self._layout.block_rows == 0)
        opens |= addresses == sealed[addresses >> ENV_SHIFT]
        starts, stops = addresses[opens], addresses[np.roll(opens, -1)] + 1
        payloads = np.array(self._encode(starts, stops), object)
        starts = np.concatenate([self._starts, starts])
        order = starts.argsort()
        self._starts = starts[order]
        self._stops = np.concatenate([self._stops, stops])[order]
        self._payloads = np.concatenate([self._payloads, payloads])[order]

    def _items(self, cuts: Cuts, keep: frozenset[int]) -> Items:
        layout = self._layout
        if layout.geometry.edge == "cross":
            # A segment ends on a row that the next step will replace, so it shares no block.
            starts, counts = cuts.firsts, np.ones_like(cuts.firsts)
            refs = cuts.anchors.view(np.uint64) + self._block_nonce
            chunks = _chunks(refs, self._encode(starts, cuts.lasts + 1))
        else:
            first = self._starts.searchsorted(cuts.firsts, "right") - 1
            counts = self._starts.searchsorted(cuts.lasts, "right") - first
            blocks, starts = ranges(first, counts), self._starts[first]
            keys, used = self._starts.view(np.uint64) + self._block_nonce, np.unique(blocks)
            refs, chunks = keys[blocks], _chunks(keys[used], self._payloads[used])
        states = []
        if layout.stores_start_state:
            addresses = cuts.anchors - np.minimum(cuts.steps, layout.geometry.burn_in)
            states = [self._states[address] for address in addresses.tolist()]
            keys = addresses.view(np.uint64) + self._state_nonce
            chunks |= _chunks(keys, states)
            refs, counts = np.insert(refs, counts.cumsum(), keys), counts + 1
        index = self._streams.index(cuts.anchors)
        columns = functools.partial(assemble, layout, self._streams.rows, index, states)
        return Items(cuts.anchors - starts, counts, refs, chunks, keep, columns, cuts)

    def pack(self, cuts: Cuts, needed: Index, *, closing: bool) -> Iterator[Items]:
        """`needed` is each environment's first row that later windows may use."""
        if self._layout.geometry.edge != "cross":
            self._seal(cuts)
        live = self._stops > needed[self._starts >> ENV_SHIFT]
        keys = self._starts.view(np.uint64) + self._block_nonce
        for start in range(0, len(cuts.anchors), self._parcel_items):
            stop = start + self._parcel_items
            keep = keys if stop < len(cuts.anchors) else keys[live]
            part = Cuts(*(column[start:stop] for column in cuts))
            yield self._items(part, frozenset(keep.tolist()))
        self._starts, self._stops = self._starts[live], self._stops[live]
        self._payloads = self._payloads[live]
        floors = needed.tolist()
        self._states = {a: s for a, s in self._states.items() if a >= floors[a >> ENV_SHIFT]}


class TransitionPacker:
    """Stores small transitions finished, several to a chunk."""

    def __init__(self, layout: Layout, streams: Streams) -> None:
        self._layout, self._streams = layout, streams
        self._nonce, self._chunks_made = _nonce(), 0
        self._waiting: Rows = np.zeros(0, layout.transition)  # Too few to fill a bundle.

    def pack(self, cuts: Cuts, needed: Index, *, closing: bool) -> Iterator[Items]:
        layout, bundle = self._layout, self._layout.window.rows_per_item
        held = len(self._waiting)
        total = held + len(cuts.anchors)
        count = -(-total // bundle) * bundle if closing else total // bundle * bundle
        rows: Rows = np.zeros(max(total, count), layout.transition)
        opaque(rows)[:held] = opaque(self._waiting)
        if len(cuts.anchors):
            index = self._streams.index(cuts.anchors)
            for path, values in assemble(layout, self._streams.rows, index).items():
                rows[path][held:total] = values
        rows, self._waiting = rows[:count], rows[count:]
        if not count:
            return
        starts = np.arange(0, count, layout.block_rows)
        keys = np.arange(len(starts), dtype=np.uint64) + np.uint64(self._chunks_made) + self._nonce
        self._chunks_made += len(starts)
        chunks = _chunks(keys, layout.encode(rows, starts, starts + layout.block_rows))
        blocks, anchors = np.divmod(np.arange(0, count, bundle), layout.block_rows)

        def columns() -> Columns:
            return {path: rows[path].copy() for path in rows.dtype.names or ()}

        yield Items(
            anchors, np.ones_like(anchors), keys[blocks], chunks, frozenset(), columns, cuts
        )
