"""Stages the observations that are not stored as given: frame stacks and quantized images."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replayline.tables import Frames, Image
from replayline.writers.fields import Clock, batch_shapes, conform

_CHECK_EVERY = 16
_WORD = np.dtype("<u4")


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
        self._next_path, self._dtype = f"next_{path}", np.dtype(leaf.dtype)
        self._stack_shapes = batch_shapes(num_envs, leaf.shape)
        self._frame_shapes = batch_shapes(num_envs, leaf.stored_shape)
        self._newest = np.zeros((num_envs, *leaf.stored_shape), leaf.dtype)
        self._packed = leaf.fills_word
        self._steps = 0
        self._before = self._after = self._newest

    def _conform(self, path: str, value: Any) -> NDArray[Any]:
        """Whole stacks, or the newest frames alone, with the batch axis."""
        usual = type(value) is np.ndarray and value.dtype is self._dtype
        if usual and value.shape == self._stack_shapes[0] and value.flags.c_contiguous:
            return value  # type: ignore[no-any-return]
        array = conform(path, value, self._dtype, *self._stack_shapes, *self._frame_shapes)
        shapes = self._stack_shapes if array.shape in self._stack_shapes else self._frame_shapes
        return np.ascontiguousarray(array, self._dtype).reshape(shapes[0])

    def take_observation(self, value: Any) -> None:
        self._before = self._conform(self._path, value)

    def take_next_observation(self, value: Any) -> None:
        self._after = self._conform(self._next_path, value)

    def _is_stack(self, observations: NDArray[Any]) -> bool:
        return observations.ndim > self._newest.ndim

    def _pick_newest(self, observations: NDArray[Any], out: NDArray[Any]) -> None:
        if not self._is_stack(observations):
            out[:] = observations
        elif self._packed:
            # Read from its fourth byte on, each word has the newest pixel as its low byte.
            stacks, pixels = observations.reshape(len(out), -1), out.reshape(len(out), -1)
            pixels[:, :-1] = stacks[:, 3:-1].view(_WORD)
            pixels[:, -1] = stacks[:, -1]
        else:
            out[:] = observations[:, -1] if self._leaf.axis == 0 else observations[..., -1]

    def _frames(self, stacks: NDArray[Any], part: slice) -> bytes:
        return (stacks[:, part] if self._leaf.axis == 0 else stacks[..., part]).tobytes()

    def _moved_on(self, before: NDArray[Any], after: NDArray[Any]) -> bool:
        if self._packed:
            return bool(
                (before.view(_WORD) >> 8).tobytes() == (after.view(_WORD) & 0xFFFFFF).tobytes()
            )
        return self._frames(before, slice(1, None)) == self._frames(after, slice(-1))

    def _check(self, env: int, starting: bool) -> None:
        before, after, leaf = self._before[env : env + 1], self._after[env : env + 1], self._leaf
        where = f"{self._path} of environment {env}"
        newest = np.empty_like(self._newest[:1])
        self._pick_newest(before, newest)
        if not starting and newest.tobytes() != self._newest[env].tobytes():
            raise ValueError(f"{where}: is not the last next_observation, yet no episode ended")
        if not self._is_stack(before):
            return
        if starting:
            padding = (newest if leaf.padding == "repeat" else np.zeros_like(newest)).tobytes()
            if any(self._frames(before, slice(k, k + 1)) != padding for k in range(leaf.depth - 1)):
                raise ValueError(
                    f"{where}: an episode's first stack does not match "
                    f"Frames(axis={leaf.axis}, padding={leaf.padding!r})"
                )
        if self._is_stack(after) and not self._moved_on(before, after):
            raise ValueError(
                f"next_{where}: is not the observation moved on by one frame along axis "
                f"{leaf.axis}; at an episode's end, give the final observation"
            )

    def check(self, starting: Collection[int], idle: Collection[int]) -> None:
        for env in starting:
            self._check(env, starting=True)
        for env in range(-self._steps % _CHECK_EVERY, self._num_envs, _CHECK_EVERY):
            if env not in idle and env not in starting:
                self._check(env, starting=False)

    def store(
        self,
        observation: NDArray[Any],
        next_observation: NDArray[Any],
        starting: Collection[int],
        idle: Collection[int],
    ) -> None:
        # Picking a frame out of a stack is the slow part, so each is picked only once.
        observation[:] = self._newest
        for env in starting:
            self._pick_newest(self._before[env : env + 1], observation[env : env + 1])
        self._pick_newest(self._after, next_observation)
        for env in idle:
            next_observation[env] = observation[env]
        self._newest = next_observation
        self._steps += 1
        self._before = self._after = self._newest
