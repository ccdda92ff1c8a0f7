"""Turns rows and anchors into the columns of a batch.

Readers use it on sampled blocks, and writers on their own rows. Bookkeeping arrays are
[position, item]; the fields are gathered straight into the order that the caller wants.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replayline.tables.gather import Index, Mask, gather, gather_observation
from replayline.tables.layout import STEP, TERMINAL, TRUNCATED, Columns, Layout, Rows, as_next
from replayline.tables.windows import Episodes, Segments, Sequences, Transitions


def _expand(values: NDArray[Any], like: NDArray[Any]) -> NDArray[Any]:
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


class _Windows:
    """Where each position of a batch of windows lies in the rows."""

    def __init__(self, layout: Layout, rows: Rows, anchors: Index, time_major: bool) -> None:
        self.layout, self.rows, self.anchors, self.time_major = layout, rows, anchors, time_major
        burn_in, length, lookahead, _, _ = layout.geometry
        #: Each position's distance from the anchor.
        self.offset = np.arange(-burn_in, length + lookahead)[:, None]

    def kinds(self, count: int) -> NDArray[np.uint8]:
        """The kinds of `count` rows from each anchor. Past a window's end they mean nothing."""
        index = np.minimum(self.anchors + np.arange(count)[:, None], len(self.rows) - 1)
        return gather(self.rows, "kind", index)

    def find_episode_edges(self) -> None:
        kinds = self.kinds(self.offset[-1, 0] + 1)
        #: The offset of the closing row, or one past the window if it is not in it.
        self.end = np.logical_and.accumulate(kinds == STEP).sum(axis=0)
        first = -np.minimum(self.rows["step"][self.anchors], self.layout.geometry.burn_in)
        self.index = self.anchors + np.minimum(np.maximum(self.offset, first), self.end)
        self.valid = (self.offset >= first) & (self.offset <= self.end)
        self.real = self.valid & (self.offset < self.end)
        #: How the episode ended, or STEP if not within the window.
        self.ending = gather(self.rows, "kind", self.index[-1])
        self.real[-1] = False  # The last position is there to bootstrap from; it has no outcome.
        self.last_step = self.real & (self.offset == self.end - 1)
        self.terminated = self.last_step & (self.ending == TERMINAL)

    def ordered(self, values: NDArray[Any]) -> NDArray[Any]:
        """From [position, item] to the caller's order."""
        return values if self.time_major else np.ascontiguousarray(values.swapaxes(0, 1))

    def observations(self, index: Index, keep: Mask | None = None) -> Columns:
        return {
            path: gather_observation(self.rows, path, leaf, index, keep)
            for path, leaf in self.layout.observations.items()
        }

    def next_observations(self, index: Index) -> Columns:
        return {as_next(path): values for path, values in self.observations(index).items()}

    def fields(self, index: Index, keep: Mask | None = None) -> Columns:
        """Observations, actions, extras and per-step state. Closing rows hold zeros."""
        others = (*self.layout.actions, *self.layout.annotations)
        columns = {path: gather(self.rows, path, index, keep) for path in others}
        return columns | self.observations(index, keep)

    def rewards(self, index: Index, keep: Mask | None = None) -> NDArray[Any]:
        rewards = gather(self.rows, "reward", index, keep)
        clip = self.layout.window.reward_clip
        if clip is None:
            return rewards
        clipped = np.sign(rewards) if clip == "sign" else np.clip(rewards, *clip)
        if keep is not None:
            clipped[~keep] = 0
        return clipped.astype(rewards.dtype, copy=False)

    def n_step(self, gamma: float, rewards: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        """Reward sums, bootstrap discounts and step counts of the trained positions."""
        burn_in, length, n, _, _ = self.layout.geometry
        dtype = self.layout.return_dtype
        factors = gather(self.rows, "discount", self.index).astype(dtype, copy=False) * gamma
        factors[self.terminated] = 0
        factors[~self.real] = 1
        total = rewards[burn_in : burn_in + length].astype(dtype)
        discount = factors[burn_in : burn_in + length].copy()
        for start in range(burn_in + 1, burn_in + n):
            total += _expand(discount, total) * rewards[start : start + length]
            discount *= factors[start : start + length]
        steps = np.clip(self.end - self.offset[burn_in : burn_in + length], 0, n).astype(np.int32)
        return total, discount.astype(np.float32, copy=False), steps


def _transitions(w: _Windows, window: Transitions) -> Columns:
    w.find_episode_edges()
    (reward,), (discount,), (steps,) = w.n_step(window.gamma, w.rewards(w.index, w.real))
    return {
        **w.fields(w.anchors),
        **w.next_observations(w.anchors + steps),
        "reward": reward,
        "discount": discount,
        "n_steps": steps,
        "mask": np.ones(len(steps), bool),
    }


def _sequences(w: _Windows, window: Sequences) -> Columns:
    w.find_episode_edges()
    trained = slice(window.burn_in, window.burn_in + window.length)
    mask = w.real & (w.offset >= 0) & (w.offset < window.length)
    rewards = w.rewards(w.index, w.real)
    columns = {
        "reward": rewards,
        "discount": gather(w.rows, "discount", w.index, w.real),
        "terminated": w.terminated,
        "truncated": w.last_step & (w.ending == TRUNCATED),
        "valid": w.valid,
        "mask": mask,
    }
    names = ("n_step_reward", "n_step_discount", "n_steps")
    for name, values in zip(names, w.n_step(window.gamma, rewards), strict=True):
        columns[name] = np.zeros(mask.shape + values.shape[2:], values.dtype)
        np.copyto(columns[name][trained], values, where=_expand(mask[trained], values))
    columns = {name: w.ordered(values) for name, values in columns.items()}
    columns["length"] = np.minimum(w.end, window.length).astype(np.int32)
    return columns | w.fields(w.ordered(w.index), columns["valid"])


def _chunks(w: _Windows, window: Episodes) -> Columns:
    w.find_episode_edges()
    if window.starts_per_item > 1:
        shift = np.random.default_rng().integers(np.minimum(w.end, window.starts_per_item))
        w.anchors, w.offset = w.anchors + shift, w.offset[: window.length + 1]
        w.find_episode_edges()
    absorbing = ~w.real & (w.ending == TERMINAL)
    index, real, mask, shown, absorbed, nonterminal = (
        w.ordered(values[:-1])
        for values in (
            w.index,
            w.real,
            w.real | absorbing,
            w.valid | absorbing,
            absorbing,
            w.real & ~w.terminated,
        )
    )
    columns = w.fields(index, shown)
    for path, leaf in w.layout.actions.items():
        if window.absorbing_action == "last":
            actions = gather(w.rows, path, index[absorbed] - 1)
        else:
            rng, shape = np.random.default_rng(), (absorbed.sum(), *leaf.shape)
            if np.dtype(leaf.dtype).kind == "f":
                actions = rng.uniform(leaf.low, leaf.high, shape)
            else:
                actions = rng.integers(leaf.low, leaf.high, shape, endpoint=True)
        columns[path][absorbed] = actions
    return {
        **columns,
        "reward": w.rewards(index, real),
        "nonterminal": nonterminal.astype(np.float32),
        "mask": mask,
    }


def _segments(w: _Windows, window: Segments) -> Columns:
    # At most every other row closes an episode, so the steps are among the first 2 * length.
    closing = w.kinds(2 * window.length) != STEP
    offsets = np.argsort(closing, axis=0, kind="stable")[: window.length]
    index = w.ordered(w.anchors + offsets)
    ending = gather(w.rows, "kind", index + 1)
    return {
        **w.fields(index),
        **w.next_observations(index + 1),
        "reward": w.rewards(index),
        "discount": gather(w.rows, "discount", index),
        "terminated": ending == TERMINAL,
        "truncated": ending == TRUNCATED,
    }


_ASSEMBLERS: dict[type, Any] = {
    Transitions: _transitions,
    Sequences: _sequences,
    Episodes: _chunks,
    Segments: _segments,
}


def assemble(
    layout: Layout,
    rows: Rows,
    anchors: Index,
    states: Sequence[bytes] = (),
    time_major: bool = False,
) -> Columns:
    """Every column of the windows at `anchors`, except key and weight."""
    windows = _Windows(layout, rows, anchors, time_major)
    columns: Columns = _ASSEMBLERS[type(layout.window)](windows, layout.window)
    if layout.stores_start_state:
        starts = np.frombuffer(b"".join(states), layout.start_state)
        columns |= {path: starts[path].copy() for path in layout.start_states}
    return columns


def unpack(
    layout: Layout, chunks: list[bytes], counts: Index, anchors: Index, time_major: bool
) -> Columns:
    """The columns of sampled items. Item i has the next `counts[i]` chunks, its state last."""
    states = []
    if layout.stores_start_state:
        chunks = chunks.copy()
        states = [chunks.pop(end - 1) for end in counts.cumsum()[::-1].tolist()][::-1]
        counts = counts - 1
    rows, block_starts = layout.decode(chunks)
    anchors = anchors + block_starts[counts.cumsum() - counts]
    if not layout.premade:
        return assemble(layout, rows, anchors, states, time_major)
    index = (anchors[:, None] + np.arange(layout.window.rows_per_item)).ravel()
    return {path: gather(rows, path, index) for path in rows.dtype.names or ()}


def blank_columns(layout: Layout, batch_size: int, time_major: bool) -> Columns:
    """Columns with the shapes and dtypes of a batch, key and weight included."""
    rows: Rows = np.zeros(layout.geometry.positions, layout.row)
    anchors = np.zeros(batch_size, np.int64)
    states = [bytes(layout.start_state.itemsize)] * batch_size
    about: Columns = {"key": anchors.view(np.uint64), "weight": anchors.astype(np.float32)}
    return assemble(layout, rows, anchors, states, time_major) | about
