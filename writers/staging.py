"""Holds appended steps, checked and copied, until there are enough to process in bulk."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replayline.tables import Array, Frames, Image, nest
from replayline.tables.layout import Layout, Rows
from replayline.writers.fields import copier
from replayline.writers.pixels import StackSplitter, quantizer

_BYTES = 8 * 2**20
_STEPS = 4096
_TICKS = 1024


def _where(mask: NDArray[np.bool_]) -> set[int]:
    """Mostly empty, which a look at the bytes shows sooner than any NumPy call."""
    return set(np.flatnonzero(mask).tolist()) if 1 in mask.tobytes() else set()


class Staging:
    """Arrays of [tick, environment]. A step that fails a check leaves no trace."""

    def __init__(self, layout: Layout, num_envs: int) -> None:
        step_bytes = 2 * layout.row.itemsize + layout.start_state.itemsize
        self.capacity = max(1, min(_TICKS, min(_STEPS, _BYTES // step_bytes) // num_envs))
        self.tick = 0
        shape = (self.capacity, num_envs)
        self.steps: Rows = np.zeros(shape, layout.row)
        #: Rows that hold only the next observation.
        self.successors: Rows = np.zeros(shape, layout.row)
        self.start_states: Rows = np.zeros(shape, layout.start_state)
        self.terminated, self.truncated = np.zeros((2, *shape), bool)
        self.active = np.ones(shape, bool)
        self._discounts = self.steps["discount"]
        self._discounts[:] = 1

        self._splitters = {
            path: StackSplitter(path, leaf, num_envs)
            for path, leaf in layout.observations.items()
            if isinstance(leaf, Frames)
        }
        self._frame_columns = [
            (splitter, self.steps[path], self.successors[path])
            for path, splitter in self._splitters.items()
        ]
        self._between_episodes = set(range(num_envs))  # Kept up only for the splitters.

        def put_field(path: str, leaf: Array) -> Callable[[Any], None]:
            field = path.removeprefix("next_")
            if field in self._splitters:
                splitter = self._splitters[field]
                return (
                    splitter.take_observation if path == field else splitter.take_next_observation
                )
            rows = self.start_states if field in layout.start_states else self.steps
            column = (rows if path == field else self.successors)[field]
            if isinstance(leaf, Image):
                return quantizer(path, leaf, column, self)
            return copier(path, column, self)

        spec = layout.spec
        self._observation = nest.visitor(spec.observation, "observation", put_field)
        self._next_observation = nest.visitor(spec.observation, "next_observation", put_field)
        self._action = nest.visitor(spec.action, "action", put_field)
        self._extras = nest.visitor(spec.extras, "extras", put_field)
        self._state = nest.visitor(spec.state, "state", put_field)
        self._reward = put_field("reward", spec.reward)
        self._terminated = copier("terminated", self.terminated, self, shared=True)
        self._truncated = copier("truncated", self.truncated, self, shared=True)
        self._discount = copier("discount", self._discounts, self, shared=True)
        self._active = copier("active", self.active, self, shared=True)
        self._needs_extras, self._needs_state = spec.extras != (), spec.state != ()

    def put(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        next_observation: Any,
        extras: Any,
        state: Any,
        discount: Any,
        active: Any,
    ) -> None:
        try:
            self._observation(observation)
            self._action(action)
            self._reward(reward)
            self._terminated(terminated)
            self._truncated(truncated)
            self._next_observation(next_observation)
            if self._needs_extras or extras is not None:
                self._extras(extras)
            if self._needs_state or state is not None:
                self._state(state)
            if discount is not None:
                self._discount(discount)
            if active is not None:
                self._active(active)
            if self._splitters:
                self._split_stacks(active is None)
        except BaseException:
            self._discounts[self.tick], self.active[self.tick] = 1, True
            raise
        self.tick += 1

    def _split_stacks(self, all_active: bool) -> None:
        tick = self.tick
        idle = set() if all_active else _where(~self.active[tick])
        starting = self._between_episodes - idle
        for splitter in self._splitters.values():
            splitter.check(starting, idle)
        for splitter, observations, successors in self._frame_columns:
            splitter.store(observations[tick], successors[tick], starting, idle)
        ended = _where(self.terminated[tick]) | _where(self.truncated[tick])
        self._between_episodes = (self._between_episodes - starting) | (ended - idle)

    def end_episodes(self, envs: NDArray[np.bool_]) -> None:
        self._between_episodes |= _where(envs)

    def clear(self) -> None:
        self._discounts[: self.tick], self.active[: self.tick] = 1, True
        self.tick = 0
