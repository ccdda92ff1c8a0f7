"""Stages the observations that are not stored as given: frame stacks and quantized images."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replayline.tables import Frames, Image
from replayline.writers.fields import Clock, batch_shapes, conform

_CHECK_EVERY = 16


def quantizer(path: str, leaf: Image, column: NDArray[Any], clock: Clock) -> Callable[[Any], None]:
    shapes = batch_shapes(column.shape[1], leaf.shape)

    def put(value: Any) -> None:
        column[clock.tick] = conform(path, value, column.dtype, *shapes) >> (8 - leaf.bits)

    return put


class StackSplitter:
    """Takes the newest frame of each stack, and checks that the rest can be rebuilt.

    The check runs on the first step of every episode, and on one step in 16 otherwise: a wrong
    axis, order or padding shows at once, at a fraction of the cost of comparing every stack.
    """

    def __init__(self, path: str, leaf: Frames, num_envs: int) -> None:
        self._path, self._leaf, self._num_envs = path, leaf, num_envs
        self._dtype = np.dtype(leaf.dtype)
        self._stack_shapes = batch_shapes(num_envs, leaf.shape)
        self._frame_shapes = batch_shapes(num_envs, leaf.stored_shape)
        self._newest = np.zeros((num_envs, *leaf.stored_shape), leaf.dtype)
        self._steps = 0
        self._before = self._after = self._newest

    def _frames(self, path: str, value: Any) -> NDArray[Any]:
        """A view as [environment, frame, ...], of whole stacks or of the newest frames alone."""
        array = conform(path, value, self._dtype, *self._stack_shapes, *self._frame_shapes)
        if array.shape not in self._stack_shapes:
            return array.reshape(self._num_envs, 1, *self._leaf.stored_shape)
        array = array.reshape(self._stack_shapes[0])
        return array if self._leaf.axis == 0 else array.transpose(0, -1, *range(1, array.ndim - 1))

    def take_observation(self, value: Any) -> None:
        self._before = self._frames(self._path, value)

    def take_next_observation(self, value: Any) -> None:
        self._after = self._frames(f"next_{self._path}", value)

    def _same(self, first: NDArray[Any], second: NDArray[Any] | int) -> bool:
        if self._dtype.kind in "fc":  # Compare what would be stored, NaN included.
            return bool(np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True))
        return bool((first == second).all())

    def check(self, starting: list[int], active: NDArray[np.bool_]) -> None:
        before, after, leaf = self._before, self._after, self._leaf
        sampled = range(-self._steps % _CHECK_EVERY, self._num_envs, _CHECK_EVERY)
        for env in {*starting, *(env for env in sampled if active[env])}:
            where = f"{self._path} of environment {env}"
            if env in starting:
                padding = before[env, -1:] if leaf.padding == "repeat" else 0
                if not self._same(before[env, :-1], padding):
                    raise ValueError(
                        f"{where}: an episode's first stack does not match "
                        f"Frames(axis={leaf.axis}, padding={leaf.padding!r})"
                    )
            elif not self._same(before[env, -1], self._newest[env]):
                raise ValueError(f"{where}: is not the last next_observation, yet no episode ended")
            if before.shape == after.shape and not self._same(before[env, 1:], after[env, :-1]):
                raise ValueError(
                    f"next_{where}: is not the observation moved on by one frame along "
                    f"axis {leaf.axis}; at an episode's end, give the final observation"
                )

    def store(
        self,
        observation: NDArray[Any],
        next_observation: NDArray[Any],
        starting: list[int],
        active: NDArray[np.bool_],
    ) -> None:
        # Picking a frame off the last axis is slow, so each is picked only once.
        observation[:] = self._newest
        for env in starting:
            observation[env] = self._before[env, -1]
        next_observation[:] = self._after[:, -1]
        np.copyto(self._newest.T, next_observation.T, where=bool(active.all()) or active)
        self._steps += 1
        self._before = self._after = self._newest
