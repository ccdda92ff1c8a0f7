"""A workload's data, laid out before timing as a vector environment would hand it over."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, cycle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks import atari
from benchmarks.workloads import (
    EPISODE_LENGTH,
    NUM_ACTIONS,
    STATE_SIZE,
    Observation,
    Sequences,
    Workload,
)


class Tick(NamedTuple):
    """One step of every environment. Each array is `[num_envs, ...]`."""

    observation: NDArray[Any]
    action: NDArray[np.int32]
    reward: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    next_observation: NDArray[Any]  # Where an episode ends, its final observation.
    state: tuple[NDArray[np.float32], ...]  # An LSTM's two halves for sequences, else empty.


@dataclass(frozen=True)
class Experience:
    """An endless stream: `opening` puts the environments out of step, then `loop` repeats."""

    opening: list[Tick]
    loop: list[Tick]

    def __iter__(self) -> Iterator[Tick]:
        return chain(self.opening, cycle(self.loop))


def prepare(workload: Workload, num_envs: int) -> Experience:
    """Gives each environment its own episodes, and cuts its first one short by its own amount."""
    rng = np.random.default_rng(0)
    shape = (2 * EPISODE_LENGTH, num_envs)
    kind = workload.observation
    observation = np.empty(shape + kind.shape, kind.dtype)
    next_observation = np.empty_like(observation)
    terminated, truncated = np.zeros(shape, bool), np.zeros(shape, bool)

    for env in range(num_envs):
        episodes = _episodes(workload, seed=env)
        cut = (len(episodes[0]) - 1) * env // num_envs
        first = episodes[0][: len(episodes[0]) - cut]
        start = 0
        for episode in chain([first], cycle([*episodes[1:], episodes[0]])):
            end = start + len(episode) - 1
            kept = min(end, shape[0]) - start
            observation[start:end, env] = episode[:kept]
            next_observation[start:end, env] = episode[1 : kept + 1]
            if end > shape[0]:
                break
            # Only the last of an environment's episodes runs into the time limit.
            timed_out = episode is episodes[-1] or (episode is first and len(episodes) == 1)
            (truncated if timed_out else terminated)[end - 1, env] = True
            start = end

    action = rng.integers(NUM_ACTIONS, size=shape, dtype=np.int32)
    reward = rng.standard_normal(shape, np.float32)
    halves = 2 if isinstance(workload, Sequences) else 0
    state = np.tanh(rng.standard_normal((shape[0], halves, num_envs, STATE_SIZE), np.float32))
    columns = (observation, action, reward, terminated, truncated, next_observation)
    ticks = [Tick(*row) for row in zip(*columns, map(tuple, state), strict=True)]
    return Experience(opening=ticks[:EPISODE_LENGTH], loop=ticks[EPISODE_LENGTH:])


def _episodes(workload: Workload, seed: int) -> list[NDArray[Any]]:
    """The observations of episodes that total `EPISODE_LENGTH` steps, final ones included."""
    kind, rng = workload.observation, np.random.default_rng(seed)
    if workload.incompressible:
        *frame, depth = kind.shape
        frames = rng.integers(256, size=(EPISODE_LENGTH + depth, *frame), dtype=np.uint8)
        frames[: depth - 1] = 0
        return [np.lib.stride_tricks.sliding_window_view(frames, depth, axis=0)]
    if kind is Observation.FRAME_STACK:
        return atari.stacked_episodes(seed)
    if kind is Observation.RGB:
        return [atari.rgb_episode(seed)]
    length = int(rng.integers(EPISODE_LENGTH // 4, EPISODE_LENGTH * 3 // 4))
    lengths = [length, EPISODE_LENGTH - length]
    if workload.episode_length:
        lengths = [workload.episode_length] * (EPISODE_LENGTH // workload.episode_length)
    return [rng.standard_normal((steps + 1, *kind.shape), np.float32) for steps in lengths]
